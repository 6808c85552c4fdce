"""Rewrites a block's method, so that its runs of statements without side effects can be fused."""
