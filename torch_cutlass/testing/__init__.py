"""Cases for each op, and what runs and times kernels on them. `import torch_cutlass` skips it."""
