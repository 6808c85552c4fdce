"""What all ops share: declaring, checking, autograd, and PyTorch's other features."""
