"""The kernels compile for each target, at released models' shapes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from atom_core.kernels import triton as package
from atom_core.kernels.triton.targets import TARGETS

_GPUS = ["sm_90", "gfx942", "gfx950"]


def compiled(cases):
    def for_target(name):
        command = [sys.executable, "-m", "tests.gpu.compiling", name, cases]
        variables = os.environ | {"TRITON_INTERPRET": "0"}
        return list(map(json.loads, subprocess.check_output(command, env=variables, text=True).splitlines()))

    with ThreadPoolExecutor() as pool:
        results = dict(zip(_GPUS, pool.map(for_target, _GPUS), strict=True))
    too_large = {
        name: [one for one in own if one["spills"] or one["shared"] > TARGETS[name].shared_bytes]
        for name, own in results.items()
    }
    assert too_large == {name: [] for name in _GPUS}
    return [{one["kernel"] for one in own} for own in results.values()]


def test_latent_decode():
    assert compiled("MLA V3, FP8, 64") == [{"_absorb", "_attend", "_merge", "_product"}] * 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_kernel():
    source = "".join(path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(?:launch\(|_over_rows\(\s*launch,)\s*(_\w+)", source))
    assert compiled("") == [launched] * 3
