"""The parts of `tune` that are not the command itself."""
