"""The parts that `grouped_gemm` and its private kin share."""
