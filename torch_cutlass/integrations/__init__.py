"""What other libraries need in order to handle our quantized layers."""
