"""The plain products: `gemm`, `gemm_` and `linear`."""
