"""The scenarios of tests/scripts/ranks.py. Each compares a rank with one process's results."""
