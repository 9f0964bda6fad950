"""Watches the weight files that loading left mapped: by omni's direct mmap, or by transformers and diffusers."""

import ctypes
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from atom_core.checkpoint.watch import FileWatch

_LENGTH_BYTES = 8


class Mapping(NamedTuple):
    """A range of this process's addresses, and the file behind it."""

    path: Path
    start: int
    end: int


def mappings() -> set[Mapping]:
    """Every file mapping of this process."""
    found = set()
    for region in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in region.addr.split("-"))
        if region.path.startswith("/"):
            found.add(Mapping(Path(region.path), start, end))
    return found


class MappedWeights(FileWatch):
    """Watches those of the mappings that are of safetensors files."""

    def __init__(self, candidates: set[Mapping]) -> None:
        paths = {path for path in {mapping.path for mapping in candidates} if _is_safetensors(path)}
        super().__init__(paths)
        self.make_checksums()
        self._views = []  # a guard lasts as long as its view
        for mapping in candidates:
            if mapping.path in paths:
                memory = (ctypes.c_char * (mapping.end - mapping.start)).from_address(mapping.start)
                self._views.append(torch.frombuffer(memory, dtype=torch.uint8))
                self.guard(mapping.path, self._views[-1])


def _is_safetensors(path: Path) -> bool:
    """By content, since a file in the hub's cache has no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return 0 < header_length < path.stat().st_size and file.read(1) == b"{"
