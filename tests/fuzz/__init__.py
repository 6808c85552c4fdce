"""A differential fuzzer over every op. `python -m tests.fuzz --help` says how to run it."""
