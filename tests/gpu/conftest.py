"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def on_amd(monkeypatch):
    from atom_core.kernels.triton.targets import TARGETS
    from tests.gpu import stand_ins

    def pretend(target="gfx942"):
        stand_ins.install(monkeypatch, target)
        monkeypatch.setitem(TARGETS, "interpreter", replace(TARGETS["interpreter"], name=target))
        monkeypatch.setenv("ATOM_KERNELS", "aiter")
        monkeypatch.setenv("AITER_MLA_DECODE_PERSISTENT_MAX_BATCH", "32")

    return pretend
