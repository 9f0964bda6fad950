"""Hosts and tokenizers want a folder. A GGUF file gets one in the cache, with its settings and a link to it."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from atom_core import machine, registry, scratch
from atom_core.checkpoint.gguf.generation import sampling_defaults
from atom_core.checkpoint.gguf.header import parts_of, read_header
from atom_core.checkpoint.gguf.mappings import model_config
from atom_core.checkpoint.gguf.tokenizer import save_tokenizer
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.names import CONFIG, GENERATION_CONFIG, GGUF_LINK
from atom_core.errors import cannot_load

_SEAL = "checksum"


def folder_for(file: Path, tokenizer: bool) -> Path:
    """Checked on each use, and made again unless it is as it was written. Without `tokenizer` it has none."""
    file = file.absolute()
    key = _key(file, tokenizer)
    folder = machine.cache_folder() / "gguf" / key
    if _is_intact(folder, key):
        return folder
    try:
        with scratch.folder_in(folder.parent, key) as made:
            _describe(file, made, tokenizer)
            (made / _SEAL).write_bytes(_checksum(made, key))
            _install(made, folder)
    except OSError as error:
        raise cannot_load(
            f"writing the settings of {file} to {folder} failed: {error.strerror}",
            "Set XDG_CACHE_HOME to a folder that may be written.",
        ) from error
    return folder


def _key(file: Path, tokenizer: bool) -> str:
    """It changes with the file, and with the code that reads it."""
    statuses = [part.stat() for part in parts_of(file) if part.exists()]
    identity = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    versions = [machine.version_of(name) for name in ("atom-core", "gguf", "tokenizers")]
    digest = hashlib.sha256(repr((file, identity, tokenizer, versions)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for architecture in registry.gguf_architectures().values():
        digest.update(architecture.source())
    return digest.hexdigest()[:24]


def _checksum(folder: Path, key: str) -> bytes:
    """Of every name and its content, since one more file can change what a host reads."""
    entries: list[tuple[str, object]] = []
    for path in sorted(folder.iterdir()):
        if path.is_symlink():
            entries.append((path.name, path.readlink()))
        elif not path.is_file():
            entries.append((path.name, None))
        elif path.name != _SEAL:
            with path.open("rb") as content:
                entries.append((path.name, hashlib.file_digest(content, "sha256").digest()))
    return hashlib.sha256(repr((key, entries)).encode()).hexdigest().encode()


def _is_intact(folder: Path, key: str) -> bool:
    seal = folder / _SEAL
    try:
        expected = _checksum(folder, key)
        return seal.is_file() and seal.stat().st_size == len(expected) and seal.read_bytes() == expected
    except OSError:
        return False


def _install(made: Path, folder: Path) -> None:
    """Each file appears whole, and every process writes the same, so processes may race."""
    if folder.is_symlink() or folder.is_file():
        folder.unlink(missing_ok=True)
    folder.mkdir(exist_ok=True)
    names = {path.name for path in made.iterdir()}
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name not in names:
            path.unlink(missing_ok=True)
    for name in names:
        (made / name).replace(folder / name)


def _describe(file: Path, folder: Path, tokenizer: bool) -> None:
    header = read_header(file)
    config = model_config(header)
    token_ids: dict[str, Any] = {}
    if tokenizer or "tokenizer.ggml.tokens" in header.metadata:
        vocabulary = Vocabulary(header)
        token_ids = vocabulary.token_ids()
        if tokenizer:
            save_tokenizer(vocabulary, folder)
    (folder / CONFIG).write_text(json.dumps(config | token_ids))
    (folder / GENERATION_CONFIG).write_text(json.dumps(token_ids | sampling_defaults(header)))
    (folder / GGUF_LINK).symlink_to(file)
