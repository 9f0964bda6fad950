"""Remembers how far each kernel was from its reference, and which were fastest. The file may be deleted at any time."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from atom_core import machine, scratch
from atom_core.kernels.interface import Kernels


class Verdicts:
    """Errors and winners by op and shapes, in a file for this device, these versions and this source of the kernels."""

    def __init__(self, device: torch.device, backends: Sequence[Kernels]) -> None:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        versions = torch.__version__, torch.version.cuda, torch.version.hip, *(one.describe() for one in backends)
        digest = hashlib.sha256(repr((hardware, versions)).encode())
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        self._path = machine.cache_folder() / f"self-check-{digest.hexdigest()[:16]}.json"
        self._verdicts = self._read()

    def error(self, key: str) -> float | None:
        """As a multiple of the tolerance, or None if it was never measured."""
        error = self._verdicts.get(key)
        return error if type(error) is float else None

    def winners(self, key: str) -> list[str]:
        """The names of the fastest for decode and for prefill, or none if there was no contest."""
        names = self._verdicts.get(key)
        return list(map(str, names)) if isinstance(names, list) and len(names) == 2 else []

    def put(self, key: str, verdict: float | list[str]) -> None:
        """Keep it, beside any that other processes have written since."""
        self._verdicts = self._read() | self._verdicts | {key: verdict}
        # Where nothing can be written, the next start checks again. Ranks may write at once, so the file is replaced.
        with contextlib.suppress(OSError), scratch.folder_in(self._path.parent, self._path.stem) as folder:
            content = json.dumps(self._verdicts).encode()
            (folder / self._path.name).write_bytes(self._checksum(content) + b"\n" + content)
            (folder / self._path.name).replace(self._path)

    def _read(self) -> dict[str, object]:
        """Nothing, unless the file is just as `put` wrote it, and under this name."""
        try:
            checksum, _, content = (self._path.read_bytes() if self._path.is_file() else b"").partition(b"\n")
            return dict(json.loads(content)) if checksum == self._checksum(content) else {}
        except (OSError, ValueError):
            return {}

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + content).hexdigest().encode()
