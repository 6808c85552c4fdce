"""Plans dense, fused, quantized and grouped GEMMs."""
