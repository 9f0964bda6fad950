"""Opens a checkpoint's files, and parses the JSON in them within limits."""

import contextlib
import json
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from atom_core.checkpoint import limits
from atom_core.errors import CheckpointError, cannot_load


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size."""
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise cannot_load(f"{path} is not a regular file")
        with path.open("rb") as file:
            if file.peek(8).startswith(b"version "):
                raise cannot_load(f"{path} is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
            yield file, status.st_size
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> CheckpointError:
    """The refusal of a file that the system would not read."""
    return cannot_load(f"reading {path} failed: {error.strerror}", "Check that it is there, and may be read.")


def too_large(subject: str, count: int, things: str, limit: int) -> CheckpointError:
    """The refusal of something above one of the limits."""
    return cannot_load(
        f"{subject} has {count} {things}, and ATOM reads at most {limit}",
        "No released model needs that many, so it is probably damaged. Download or export it again.",
    )


def invalid_json(origin: str, error: Exception) -> CheckpointError:
    """The refusal of a file, or a part of one, that does not parse."""
    return cannot_load(f"{origin} is not valid JSON: {error}", "Correct it, or download it again.")


def read_json(path: Path, max_bytes: int = limits.CONFIG_BYTES) -> dict[str, Any]:
    """The JSON object in a file."""
    parsed: dict[str, Any] = _read(path, max_bytes, dict)
    return parsed


def read_json_list(path: Path) -> list[Any]:
    """The JSON list in a file."""
    parsed: list[Any] = _read(path, limits.CONFIG_BYTES, list)
    return parsed


def _read(path: Path, max_bytes: int, kind: type) -> Any:
    with opened(path) as (file, size):
        if size > max_bytes:
            raise too_large(str(path), size, "bytes", max_bytes)
        parsed = _parse(file.read(), str(path), kind)
    level: list[Any] = [parsed]
    for _ in range(limits.JSON_DEPTH):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise cannot_load(f"{path} is nested more than {limits.JSON_DEPTH} deep")
    return parsed


def _parse(content: bytes, origin: str, kind: type) -> Any:
    """A config has no fixed schema and may hold Infinity, so a typed decoder could neither bound nor read it."""
    # Parsing costs by the item, which may be only two bytes long. Counting the punctuation is nearly free.
    counts = {"items": content.count(b","), "objects and lists": content.count(b"{") + content.count(b"[")}
    for things, count in counts.items():
        if count > limits.JSON_ITEMS:
            raise too_large(origin, count, things, limits.JSON_ITEMS)
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise invalid_json(origin, error) from error
    if not isinstance(parsed, kind):
        raise cannot_load(f"{origin} must hold a JSON {'object' if kind is dict else 'list'}")
    return parsed
