"""The machine's two limits, memory bandwidth and float32 arithmetic, from the probes in limits.cpp."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent


@functools.cache
def _probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "limits.so")
        flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        headers = f"-I{_HERE.parent / 'packages/atom-core/csrc'}"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, headers, _HERE / "limits.cpp", "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.bytes_per_second.restype = library.flops_per_second.restype = ctypes.c_double
    return library


@dataclass(frozen=True)
class Limits:
    """What the threads together can do."""

    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def trial(cls, threads: int) -> "Limits":
        return cls(_probes().bytes_per_second(threads), _probes().flops_per_second(threads))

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
