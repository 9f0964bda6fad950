import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.encodings import Encoding
from tests.support.kernels.tensors import random_matrix, with_rounding

ON_ARM = platform.machine() == "aarch64"
# Builds of one vector width differ only in their matmuls.
WIDTHS = ["portable"] if ON_ARM else ["avx512bf16", "avx2", "portable"]
VARIANTS = ["i8mm", "dotprod"] if ON_ARM else ["amx", "avx512vnni", "avx512", "avxvnni"]
EMULATED = ["amx", "avx512bf16"]
_SANITIZERS = {"libasan": "address,undefined", "libtsan": "thread"}
SANITIZE = next((kinds for runtime, kinds in _SANITIZERS.items() if runtime in os.environ.get("LD_PRELOAD", "")), "")


def _builds(isas):
    """Compiling those that must be emulated takes minutes."""
    emulated = set(EMULATED) - set(native.runnable_isas())
    return [pytest.param(isa, marks=(pytest.mark.slow, pytest.mark.heavy) if isa in emulated else ()) for isa in isas]


@pytest.fixture(scope="session")
def build_of(tmp_path_factory, pytestconfig):
    """build_of(isa) is that build, by default with a thread count that divides nothing evenly.

    Where the CPU lacks the widest, their logic is checked in instructions that any CPU runs.
    """
    root = tmp_path_factory.mktemp("builds")

    def compile_library(isa, emulate):
        cmake = Path(sys.executable).with_name("cmake")
        source = Path(__file__).parents[2] / "packages/atom-core"
        folder = root / ("emulated" if emulate else "real")
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        options = [f"-DATOM_EMULATE={emulate}", f"-DATOM_SANITIZE={SANITIZE}"]
        subprocess.run([cmake, "-S", source, "-B", folder, *options], check=True, env=plain)
        subprocess.run([cmake, "--build", folder, "--parallel", "2", "--target", f"atom_{isa}"], check=True, env=plain)
        return native.Library(folder / f"libatom_{isa}.so")

    @functools.cache
    def build(isa):
        runs = isa in native.runnable_isas()
        if not runs and isa not in EMULATED:
            pytest.skip(f"this CPU does not run {isa}")
        library = compile_library(isa, emulate=not runs) if SANITIZE or not runs else None
        threads = pytestconfig.getoption("threads")
        kernels = CpuKernels(torch.device("cpu"), isa if runs else "portable", threads, library=library)
        kernels.max_running = kernels.threads
        return kernels

    return build


@pytest.fixture(scope="session", params=_builds(WIDTHS))
def cpu(request, build_of):
    """A build of each vector width."""
    return build_of(request.param)


@pytest.fixture(scope="session", params=_builds(WIDTHS + VARIANTS))
def every_cpu(request, build_of):
    """Every build, for tests of the matmuls."""
    return build_of(request.param)


@pytest.fixture(scope="session")
def rounding(every_cpu):
    """Each build that has integer matmuls, set to use them."""
    kernels = with_rounding(every_cpu)
    if not kernels.layout.packed_size(random_matrix(1, 32, Encoding.INT8, block_widths=[32])):
        pytest.skip("this build has no integer matmuls")
    return kernels
