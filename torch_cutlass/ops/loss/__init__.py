"""A head's product and its softmax, a chunk of rows at a time."""
