"""The `torch.compile` backend. Importing this package registers it, but does not load Dynamo."""

from . import registration
from .report import Outcome, Report, compile_report

__all__ = ["Outcome", "Report", "compile_report", "registration"]
