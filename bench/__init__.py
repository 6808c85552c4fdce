"""Times torch_cutlass beside PyTorch. `python -m bench --help` says how."""
