"""The convolution kernels."""
