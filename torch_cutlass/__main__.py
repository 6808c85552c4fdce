"""`python -m torch_cutlass`, the same as `torch-cutlass`."""

import sys

from .cli import main

sys.exit(main())
