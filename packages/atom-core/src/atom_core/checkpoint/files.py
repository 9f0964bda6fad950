"""Finds a checkpoint's folder, and reads the JSON files in it."""

import contextlib
import functools
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from atom_core.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_TOKENIZER = (
    "token*",
    "*.model",
    "vocab*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template*",
)
_LONGEST_JSON, _DEEPEST, _MOST_SHARDS = 200_000_000, 32, 10_000


def locate(
    model: str | Path,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
    tokenizer: bool = False,
) -> Path:
    """The folder `model`, or else the download of the hub repository of that name."""
    path = Path(model).expanduser()
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file. Give the folder that holds {CONFIG} and the safetensors weights.")
    if str(model).startswith(("/", ".", "~")):
        raise CheckpointError(f"{path} is not a folder.")

    download = functools.partial(_download, str(model), revision, cache_dir, token)
    folder = download(CONFIG, GENERATION_CONFIG, INDEX, *_TOKENIZER if tokenizer else ())
    if not weights:
        return folder
    # By name, because many repositories hold the weights a second time in another form.
    return download(*weight_files(folder))


def weight_files(folder: Path, single_file: str = SINGLE_FILE) -> list[str]:
    """transformers also prefers the single file, when a folder has both."""
    index = folder / f"{single_file}.index.json"
    return _read_index(index) if index.exists() and not (folder / single_file).exists() else [single_file]


@functools.cache
def _download(
    repository: str, revision: str | None, cache_dir: str | None, token: str | bool | None, *names: str
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(repository, revision=revision, cache_dir=cache_dir, token=token, allow_patterns=[*names])
        )
    except Exception as error:
        raise CheckpointError(f"{repository} is not a folder, and fetching it from the hub failed: {error}") from error


def _read_index(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(file, str) for file in shards.values()):
        raise CheckpointError(f'{index} needs a "weight_map" from tensor names to file names.')
    if len(files := sorted(set(shards.values()))) > _MOST_SHARDS:
        raise CheckpointError(f"{index} lists {len(files)} files. ATOM reads at most {_MOST_SHARDS}.")
    for file in files:
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise CheckpointError(f"{index} points outside its checkpoint, to {file!r}.")
    return files


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size."""
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise CheckpointError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            if file.peek(8).startswith(b"version "):
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
            yield file, status.st_size
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    with opened(path) as (file, size):
        if size > _LONGEST_JSON:
            raise CheckpointError(f"{path} has {size} bytes. ATOM reads at most {_LONGEST_JSON}.")
        parsed = parse_json(file.read(), str(path))
    level: list[Any] = [parsed]
    for _ in range(_DEEPEST):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise CheckpointError(f"{path} is nested more than {_DEEPEST} deep.")
    return parsed


def parse_json(content: bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}.") from error
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{origin} must hold a JSON object.")
    return parsed
