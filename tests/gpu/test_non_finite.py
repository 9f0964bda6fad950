"""On the Triton kernels, a NaN or an infinity reaches just the tokens that see it."""

import pytest

from atom_core.kernels.arguments import Capacity
from atom_core.kernels.triton.backend import TritonKernels
from tests.support.kernels.poisoning import CASES, Trial

# The interpreter is slow, so `make test` takes only seeds that are known to need one of the kernels' guards.
_QUICK = {
    "attention": (3, 4),
    "sparse_latent_attention": (0,),
    "compress_tokens": (8,),
    "stored_nans": (0,),
    "experts": (0,),
    "row_ops": (0,),
}


def _trial(case, seed):
    marks = [] if seed in _QUICK.get(case.__name__, ()) else pytest.mark.slow
    return pytest.param(case, seed, marks=marks, id=f"{case.__name__}-{seed}")


@pytest.mark.parametrize(("case", "seed"), [_trial(case, seed) for case in CASES for seed in range(9)])
def test_triton_kernels(device, case, seed):
    with device:
        case(TritonKernels(device, Capacity()), Trial(seed, most_tokens=18))
