"""Plans the ops that run on the launcher's own kernels."""
