"""The names by which `convert` and the backend let users turn fusions off."""

FUSIONS = (
    *("bias", "residual", "sum", "activation", "gate", "gradient", "scale"),
    *("norm", "rope", "qkv", "lora", "loss"),
)
