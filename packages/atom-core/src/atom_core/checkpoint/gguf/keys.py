"""Reads a part of a GGUF file's metadata so that no key in it is passed over."""

from collections.abc import Collection
from typing import Any

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.header import Header, corrupt
from atom_core.errors import CheckpointError, cannot_load


class Keys:
    """The keys under one prefix. Any that is never asked for might change the answer, and is refused."""

    def __init__(self, header: Header, prefix: str, remedy: str) -> None:
        self.header = header
        self._prefix = f"{prefix}."
        self.remedy = remedy
        self._unread = {key for key in header.metadata if key.startswith(self._prefix)}

    def has(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def is_unread(self, key: str) -> bool:
        return self._prefix + key in self._unread

    def integer(self, key: str, default: int | None = None) -> int:
        """A list with one for each layer will do, if they are all the same."""
        stored = self.header.metadata.get(self._prefix + key)
        if isinstance(stored, list) and stored and type(stored[0]) is int:
            self.require(key, stored[:1] * len(stored))
            return stored[0]
        return int(self._get(key, int, default))

    def where_present(self, key: str, default: int | None = None) -> int:
        """As `integer`, but a list may have a 0 for each layer that lacks the part which the key describes."""
        stored = self.header.metadata.get(self._prefix + key)
        if not isinstance(stored, list):
            return self.integer(key, default)
        values = set(self.items(key, int)) - {0}
        if len(values) > 1:
            raise self.unsupported([self._prefix + key])
        return int(max(values, default=0))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, float, default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, bool, default))

    def has_integer(self, key: str) -> bool:
        """For a key that may also be a list."""
        return type(self.header.metadata.get(self._prefix + key)) is int

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, str, default))

    def items(self, key: str, kind: type) -> list[Any]:
        self.ignore(key)
        return self.header.get_list(self._prefix + key, kind)

    @property
    def num_blocks(self) -> int:
        """The layers in the file, with those of any MTP head."""
        count = self.integer("block_count")
        if not 0 < count <= limits.LAYERS:
            raise self.unsupported([f"{self._prefix}block_count"])
        return count

    def per_layer(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        """From a list, or from one value for all. There are as many as in the default, or else one for each block."""
        count = self.num_blocks if default is None else len(default)
        if default is not None and not self.has(key):
            return default
        if not isinstance(self.header.metadata.get(self._prefix + key), list):
            return [self._get(key, kind, None)] * count
        if len(values := self.items(key, kind)) < count:
            raise corrupt(self.header.path, f"{self._prefix}{key} has fewer items than the {count} layers")
        return values[:count]

    def under(self, key: str) -> list[str]:
        """The rest of each name that continues this one."""
        start = f"{self._prefix}{key}."
        return [name.removeprefix(start) for name in self.header.metadata if name.startswith(start)]

    def ignore(self, *keys: str) -> None:
        self._unread -= {self._prefix + key for key in keys}

    def require(self, key: str, *values: Any) -> None:
        """The key is absent, or has one of these values."""
        self.ignore(key)
        if self.has(key) and self.header.metadata[self._prefix + key] not in values:
            raise self.unsupported([self._prefix + key])

    def refuse_unread(self) -> None:
        if self._unread:
            raise self.unsupported(self._unread)

    def unsupported(self, keys: Collection[str]) -> CheckpointError:
        found = ", ".join(f"{key} = {self.header.metadata[key]!r:.60}" for key in sorted(keys)[:5])
        return cannot_load(f"{self.header.path} has {found}, which ATOM does not support", self.remedy)

    def _get(self, key: str, kind: type, default: Any) -> Any:
        self.ignore(key)
        return self.header.get(self._prefix + key, kind, default)
