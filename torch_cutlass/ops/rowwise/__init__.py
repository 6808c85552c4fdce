"""Ops that read and write each row once: norms, and what attention does to its heads first."""
