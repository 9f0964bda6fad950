"""AITER and MORI without an AMD GPU."""

import sys
from types import ModuleType

from atom_core import machine
from tests.gpu.stand_ins import aiter, mori
from tests.gpu.stand_ins.aiter import PROVIDED
from tests.gpu.stand_ins.checks import calls

__all__ = ["PROVIDED", "calls", "install"]


def install(monkeypatch, target):
    def module(name):
        if name not in sys.modules:
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
            if "." in name:
                setattr(module(name.rpartition(".")[0]), name.rpartition(".")[2], sys.modules[name])
        return sys.modules[name]

    calls.clear()
    aiter.install(module, target)
    mori.install(module)
    monkeypatch.setattr(machine, "version_of", {"amd-aiter": "stand-in", "amd-mori": "stand-in"}.get)
