"""Readers of quantized checkpoints: a config, and each layer's tensors, become a weight."""
