"""A quantized weight: its stored parts, and the tensor that stands for it."""
