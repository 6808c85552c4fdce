"""Products of quantized operands, and the ops that quantize and pack them."""
