"""The kernels compile for each target, at released models' shapes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from atom_core.kernels import triton as package
from atom_core.kernels.triton.targets import TARGETS

_GPUS = ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950"]


def compiled(name, cases):
    """The first tiles may not spill. The tuner will find out whether the others pay for doing so."""
    command = [sys.executable, "-m", "tests.support.gpu.compiling", name, cases]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = list(map(json.loads, printed.splitlines()))
    assert [one for one in kernels if one["shared"] > TARGETS[name].shared_bytes] == []
    assert [one for one in kernels if one["spills"] and not one["is_variant"]] == []
    return {one["kernel"] for one in kernels}


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_latent_decode(name):
    assert compiled(name, "MLA V3, FP8, 64") == {"cut_step", "_absorb", "_attend", "_merge", "_matmul"}


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", _GPUS)
def test_every_kernel_with_every_tile(name):
    source = "".join(path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(?:[ ._]launch\(|_over_rows\(\s*launch,)\s*(_\w+|cut_step)", source))
    if not TARGETS[name].has_fp8:
        launched.remove("_round_to_fp8")
    assert compiled(name, "") == launched
