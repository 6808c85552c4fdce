"""`epilogue(fn)`: each call records `fn` as a tape, and a new tape is translated into a graph."""
