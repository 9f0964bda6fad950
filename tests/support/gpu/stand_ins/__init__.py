"""The libraries of AMD's and NVIDIA's GPUs, without one."""

import sys
from functools import partial
from types import ModuleType

from atom_core import machine
from tests.support.gpu.stand_ins import aiter, mori, nvidia
from tests.support.gpu.stand_ins.aiter import PROVIDED
from tests.support.gpu.stand_ins.checks import calls

__all__ = ["PROVIDED", "calls", "install"]


def _module(monkeypatch, name):
    if not getattr(sys.modules.get(name), "is_stand_in", False):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].is_stand_in = True
        package, _, last = name.rpartition(".")
        if package:
            setattr(_module(monkeypatch, package), last, sys.modules[name])
    return sys.modules[name]


def install(monkeypatch, target):
    module = partial(_module, monkeypatch)
    calls.clear()
    if target.startswith("gfx"):
        aiter.install(module, target)
        mori.install(module)
        installed = ("amd-aiter", "amd-mori")
    else:
        nvidia.install(module)
        installed = ("flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache")
    monkeypatch.setattr(machine, "version_of", dict.fromkeys(installed, "stand-in").get)
