"""Complex data and references."""

import torch

from torch_cutlass.testing.reference import wide

COMPLEX_DTYPES = (torch.complex64, torch.complex128)
# Whether `a`, and `b`, is a conjugated view.
CONJUGATIONS = ((False, False), (True, False), (False, True), (True, True))


def gaussian_integers(*shape, dtype=torch.complex64, device="cpu"):
    """Parts so small that sums of their products are exact."""
    return torch.view_as_complex(torch.randint(-2, 3, (*shape, 2)).double()).to(device, dtype)


def viewed(x, is_conjugate):
    return x.conj() if is_conjugate else x


def assert_exact(ours, exact):
    torch.testing.assert_close(wide(ours), wide(exact), check_dtype=False, rtol=0, atol=0)
