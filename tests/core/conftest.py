import subprocess
import sys
from pathlib import Path

import pytest
import torch

from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="session")
def emulated_avx512(tmp_path_factory):
    """The AVX-512 build's vector width and tiles without its instructions, so that any CPU checks their logic."""
    build, cmake = tmp_path_factory.mktemp("emulated"), Path(sys.executable).with_name("cmake")
    source = Path(__file__).parents[2] / "packages/atom-core"
    subprocess.run([cmake, "-S", source, "-B", build, "-DATOM_EMULATE_AVX512=ON"], check=True)
    subprocess.run([cmake, "--build", build, "--parallel", "2"], check=True)
    return native.Library(build / "libatom_avx512.so")


@pytest.fixture(scope="session", params=["avx512", "avx2", "portable"])
def cpu(request):
    """Each build, with a thread count that divides nothing evenly."""
    if request.param in native.runnable_isas():
        return CpuKernels(torch.device("cpu"), request.param, threads=3)
    if request.param != "avx512":
        pytest.skip(f"this CPU does not run {request.param}")
    kernels = CpuKernels(torch.device("cpu"), "portable", threads=3)
    kernels._library = request.getfixturevalue("emulated_avx512")
    return kernels
