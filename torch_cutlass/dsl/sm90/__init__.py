"""Hopper: the WGMMA main loop, and the two kernels built on it."""
