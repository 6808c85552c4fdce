"""The kernels of older GPUs, as Hopper can test them."""
