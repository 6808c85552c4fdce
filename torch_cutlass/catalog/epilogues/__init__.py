"""The epilogue as a value: a graph of elementwise nodes between typed ports."""
