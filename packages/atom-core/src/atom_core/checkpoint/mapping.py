"""Direct mmap: tensors that are views of a checkpoint's files."""

import mmap
from pathlib import Path

import torch

from atom_core.checkpoint.safetensors import DerivedTensor, StoredTensor
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import cannot_load

# Without it Linux refuses a private mapping that is larger than its memory. Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000
# Linux cuts each request down to the disk's read-ahead, which by default is this.
_PREFETCH_BYTES = 128 << 10


class MappedFiles:
    """A file stays mapped for as long as any view of it lives."""

    def __init__(self, watch: FileWatch | None = None) -> None:
        self._watch = watch
        self._maps: dict[Path, mmap.mmap] = {}
        self._by_address: dict[int, mmap.mmap] = {}
        self._has_released = False

    def view(self, stored: StoredTensor) -> torch.Tensor:
        if isinstance(stored, DerivedTensor):
            return stored.restored(stored.derive(*map(self.view, stored.sources)))
        return stored.restored(self._as_stored(stored))

    def _as_stored(self, stored: StoredTensor) -> torch.Tensor:
        if stored.file not in self._maps:
            self._add(stored.file)
        mapped = self._maps[stored.file]
        if stored.offset + stored.bytes > len(mapped):
            raise cannot_load(f"{stored.file} was truncated while it was loading", "Load it again once it is whole.")
        count = stored.bytes // stored.dtype.itemsize
        return torch.frombuffer(mapped, dtype=stored.dtype, count=count, offset=stored.offset).view(stored.shape)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view of one of these files."""
        return self._start_of_file(tensor) is not None

    def release(self, view: torch.Tensor) -> None:
        """Gives back the pages under a view, if it is one of these files. They are read again should it be used."""
        if found := self._pages_under(view):
            mapped, offsets = found
            mapped.madvise(mmap.MADV_DONTNEED, offsets.start, len(offsets))
            self._has_released = True

    def prefetch(self, view: torch.Tensor) -> None:
        """Starts to read the pages under a view from the disk, if it is one of these files."""
        if found := self._pages_under(view):
            mapped, offsets = found
            for offset in offsets[::_PREFETCH_BYTES]:
                mapped.madvise(mmap.MADV_WILLNEED, offset, min(_PREFETCH_BYTES, offsets.stop - offset))

    def release_neighbours(self) -> None:
        """Reading one tensor maps its neighbours' pages too, so this releases once more."""
        if self._has_released:
            for mapped in self._maps.values():
                mapped.madvise(mmap.MADV_DONTNEED)

    def _pages_under(self, view: torch.Tensor) -> tuple[mmap.mmap, range] | None:
        """Its file, and its bytes in that from the start of their first page."""
        start = self._start_of_file(view)
        if start is None or not view.numel():
            return None
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        offset = view.data_ptr() - start
        return self._by_address[start], range(offset - offset % mmap.PAGESIZE, offset + (last + 1) * view.itemsize)

    def _start_of_file(self, tensor: torch.Tensor) -> int | None:
        address = tensor.data_ptr()
        return next((start for start, mapped in self._by_address.items() if 0 <= address - start < len(mapped)), None)

    def _add(self, path: Path) -> None:
        mapped = self._maps[path] = _map(path)
        self._by_address[torch.frombuffer(mapped, dtype=torch.uint8).data_ptr()] = mapped
        if self._watch:
            self._watch.guard(path, mapped)


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            # Private, so that a write to a tensor can never reach the file. Until then the pages are shared.
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, ValueError) as error:
        raise cannot_load(f"mapping {path} failed: {error}", "Copy the checkpoint to a local disk.") from error
