"""Blackwell: the persistent kernel whose sums lie in tensor memory."""
