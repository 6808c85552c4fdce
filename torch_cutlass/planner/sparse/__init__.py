"""Plans `sparse_gemm`."""
