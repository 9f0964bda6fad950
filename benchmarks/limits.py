import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, threads: int) -> "Limits":
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "limits")
            flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
            headers = f"-I{_HERE.parent / 'packages/atom-core/csrc'}"
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, headers, _HERE / "limits.cpp", "-o", program], check=True
            )
            output = subprocess.check_output([program], env={**os.environ, "OMP_NUM_THREADS": str(threads)})
        return cls(*map(float, output.split()))

    def fastest(self, size: float, flops: float) -> tuple[float, str]:
        """The least seconds that this work can take, and the limit that says so."""
        return max((size / self.bytes_per_second, "memory"), (flops / self.flops_per_second, "arithmetic"))

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:.1f} GB/s from memory, {self.flops_per_second / 1e9:.0f} GFLOPS in float32"
        )
