"""Remembers how far each kernel was from its reference. The file may be deleted at any time."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from atom_core import machine
from atom_core.kernels.interface import Kernels


class Verdicts:
    """Errors by kernel and shapes, in a file for this device, these versions and this source of the kernels."""

    def __init__(self, device: torch.device, backends: Sequence[Kernels]) -> None:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        versions = torch.__version__, torch.version.cuda, torch.version.hip, *(one.describe() for one in backends)
        digest = hashlib.sha256(repr((hardware, versions)).encode())
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        self._path = machine.cache_folder() / f"self-check-{digest.hexdigest()[:16]}.json"
        self._errors = self._read()

    def get(self, key: str) -> float | None:
        """The error as a multiple of the tolerance, or None if it was never measured."""
        return self._errors.get(key)

    def put(self, key: str, error: float) -> None:
        """Keep the error, beside any that other processes have written since."""
        self._errors = self._read() | self._errors | {key: error}
        # Where nothing can be written, the next start checks again. Ranks may write at once, so the file is replaced.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump(self._errors, file)
            os.replace(file.name, self._path)

    def _read(self) -> dict[str, float]:
        try:
            return {key: error for key, error in json.loads(self._path.read_bytes()).items() if type(error) is float}
        except (OSError, ValueError, AttributeError):
            return {}
