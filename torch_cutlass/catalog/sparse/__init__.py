"""The 2:4-sparse kernels and their format."""
