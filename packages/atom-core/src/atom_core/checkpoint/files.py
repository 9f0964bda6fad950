"""Finds a checkpoint's folder, and reads the JSON files in it."""

import functools
import json
from pathlib import Path
from typing import Any

from atom_core.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def locate(
    model: str | Path,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
) -> Path:
    """The folder `model`, or else the download of the hub repository of that name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file. Give the folder that holds {CONFIG} and the safetensors weights.")

    download = functools.partial(_download, str(model), revision, cache_dir, token)
    folder = download(CONFIG, GENERATION_CONFIG, INDEX)
    if not weights:
        return folder
    # By name, because many repositories hold the weights a second time in another form.
    return download(*(sorted(set(read_index(folder / INDEX).values())) if (folder / INDEX).exists() else [SINGLE_FILE]))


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


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor, in a sharded checkpoint."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(file, str) for file in shards.values()):
        raise CheckpointError(f'{index} needs a "weight_map" from tensor names to file names.')
    for file in set(shards.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise CheckpointError(f"{index} points outside its checkpoint, to {file!r}.")
    return shards


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error


def parse_json(content: bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}.") from error
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{origin} must hold a JSON object.")
    return parsed
