import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels


def build(folder, isa, option):
    cmake = Path(sys.executable).with_name("cmake")
    source = Path(__file__).parents[2] / "packages/atom-core"
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([cmake, "-S", source, "-B", folder, f"-D{option}=ON"], check=True, env=plain)
    subprocess.run([cmake, "--build", folder, "--parallel", "2", "--target", f"atom_{isa}"], check=True, env=plain)
    return native.Library(folder / f"libatom_{isa}.so")


@pytest.fixture(scope="session", params=["avx512bf16", "avx512", "avx2", "portable"])
def cpu(request, tmp_path_factory):
    """Each build, with a thread count that divides nothing evenly.

    Where the CPU lacks the widest, its logic is checked in instructions that any CPU runs.
    """
    isa = request.param
    sanitize = "libasan" in os.environ.get("LD_PRELOAD", "")
    runs = isa in native.runnable_isas()
    if not runs and (sanitize or isa != "avx512bf16"):
        pytest.skip(f"this CPU does not run {isa}")
    kernels = CpuKernels(torch.device("cpu"), isa if runs else "portable", threads=3)
    if sanitize:
        kernels._library = build(tmp_path_factory.mktemp(isa), isa, "ATOM_SANITIZE")
    elif not runs:
        kernels._library = build(tmp_path_factory.mktemp(isa), "avx512", "ATOM_EMULATE_AVX512")
    return kernels
