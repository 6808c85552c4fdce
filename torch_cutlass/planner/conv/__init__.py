"""Plans convolutions."""
