"""Training in FP8: the operands of its products, and their autograd nodes."""
