"""The machine's two limits, memory bandwidth and float32 arithmetic, from the probes of csrc/runtime/limits.cpp."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from atom_core.kernels.cpu import native
from atom_core.machine import usable_memory

_PROBED_BYTES = 1 << 30  # far more than any cache


@functools.cache
def _probed_memory() -> torch.Tensor:
    return torch.ones(min(_PROBED_BYTES, usable_memory().available // 2), dtype=torch.uint8)


@dataclass(frozen=True)
class Limits:
    """What the threads together can do."""

    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def trial(cls, threads: int) -> "Limits":
        library = native.library(native.runnable_isas()[0])
        return cls(library.call("read_rate", _probed_memory(), threads), library.call("arithmetic_rate", threads))

    @classmethod
    def best(cls, trials: Iterable["Limits"]) -> "Limits":
        return cls(*map(max, zip(*((one.bytes_per_second, one.flops_per_second) for one in trials), strict=True)))

    def fastest(self, size: float, flops: float) -> tuple[float, str]:
        """The least seconds that this work can take, and the limit that says so."""
        memory = size / self.bytes_per_second, f"{self.bytes_per_second / 1e9:.1f} GB/s"
        return max(memory, (flops / self.flops_per_second, f"{self.flops_per_second / 1e9:.0f} GFLOPS"))

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:.1f} GB/s from memory, {self.flops_per_second / 1e9:.0f} GFLOPS in float32"
        )
