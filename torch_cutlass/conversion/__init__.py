"""Changes an existing model in place: `convert`, `load_quantized`, and the report on both."""
