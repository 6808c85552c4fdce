"""Convolutions. The public ops are made of private ones, whose arguments the launcher can take."""

from . import derivatives  # noqa: F401
from .floating import conv2d, conv3d, conv_transpose2d
from .quantized import quantized_conv2d

__all__ = ["conv2d", "conv3d", "conv_transpose2d", "quantized_conv2d"]
