"""Lowers an epilogue, and moves its inputs and outputs."""
