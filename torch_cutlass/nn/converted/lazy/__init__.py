"""Logits that are computed only if something reads them, and that a loss need not read."""
