"""On the Triton kernels, a NaN or an infinity reaches just the tokens that see it."""

import pytest

from atom_core.kernels.interface import Capacity
from atom_core.kernels.triton.backend import TritonKernels
from tests.core.poisoning import CASES, Trial


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_triton_kernels(device, case, seed):
    with device:
        case(TritonKernels(device, Capacity()), Trial(seed, most_tokens=18))
