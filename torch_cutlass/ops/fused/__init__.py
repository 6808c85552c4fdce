"""Products with a gate, a gradient or another epilogue fused in."""
