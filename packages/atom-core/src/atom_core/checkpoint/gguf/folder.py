"""Hosts and tokenizers want a folder. A GGUF file gets one in the cache, with its settings and a link to it."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atom_core import machine, registry, scratch
from atom_core.checkpoint.gguf.generation import sampling_defaults
from atom_core.checkpoint.gguf.header import parts_of, read_header
from atom_core.checkpoint.gguf.mappings import model_config
from atom_core.checkpoint.gguf.mmproj import find_mmproj, with_images
from atom_core.checkpoint.gguf.pooling import pooling_files
from atom_core.checkpoint.gguf.tokenizer import save_tokenizer
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.names import CONFIG, GENERATION_CONFIG, GGUF_LINK, MMPROJ_LINK
from atom_core.errors import cannot_load

_SEAL = "checksum"


def folder_for(file: Path, tokenizer: bool) -> Path:
    """Checked on each use, and made again unless it is as it was written. Without `tokenizer` it has none.

    A processor of images is built around the tokenizer, so only a folder with one takes in an mmproj file.
    """
    file = file.absolute()
    mmproj = find_mmproj(file) if tokenizer else None
    key = _key([file, *parts_of(file), *filter(None, [mmproj])], tokenizer)
    folder = machine.cache_folder() / "gguf" / key
    if _is_intact(folder, key):
        return folder
    try:
        with scratch.folder_in(folder.parent, key) as made:
            _describe(file, mmproj, made, tokenizer)
            (made / _SEAL).write_bytes(_checksum(made, key))
            _install(made, folder)
    except OSError as error:
        raise cannot_load(
            f"writing the settings of {file} to {folder} failed: {error.strerror}",
            "Set XDG_CACHE_HOME to a folder that may be written.",
        ) from error
    return folder


def _key(files: Sequence[Path], tokenizer: bool) -> str:
    """It changes with the files, and with the code that reads them."""
    statuses = [file.stat() for file in files if file.exists()]
    identity = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    versions = [machine.version_of(name) for name in ("atom-core", "gguf", "tokenizers")]
    digest = hashlib.sha256(repr((files, identity, tokenizer, versions)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for architecture in registry.gguf_architectures().values():
        digest.update(architecture.source())
    return digest.hexdigest()[:24]


def _checksum(folder: Path, key: str) -> bytes:
    """Of every name and its content, since one more file can change what a host reads."""
    entries: list[tuple[str, object]] = []
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            entries.append((name, path.readlink()))
        elif not path.is_file():
            entries.append((name, None))
        elif name != _SEAL:
            with path.open("rb") as content:
                entries.append((name, hashlib.file_digest(content, "sha256").digest()))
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
    subfolders = {name for name in names if _is_folder(made / name)}
    for path in folder.iterdir():
        if _is_folder(path) and path.name not in subfolders:
            shutil.rmtree(path)
        elif path.name not in names:
            path.unlink(missing_ok=True)
    for name in subfolders:
        _install(made / name, folder / name)
    for name in names - subfolders:
        (made / name).replace(folder / name)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _describe(file: Path, mmproj: Path | None, folder: Path, tokenizer: bool) -> None:
    header = read_header(file)
    config = model_config(header)
    files = pooling_files(header, tokenizer)
    token_ids: dict[str, Any] = {}
    if tokenizer or "tokenizer.ggml.tokens" in header.metadata:
        vocabulary = Vocabulary(header)
        token_ids = vocabulary.token_ids()
        named_tokens = None
        if mmproj:
            config, processor_files, named_tokens = with_images(config | token_ids, vocabulary, mmproj)
            files |= processor_files
            (folder / MMPROJ_LINK).symlink_to(mmproj)
        if tokenizer:
            save_tokenizer(vocabulary, folder, named_tokens)
    files |= {CONFIG: config | token_ids, GENERATION_CONFIG: token_ids | sampling_defaults(header)}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    (folder / GGUF_LINK).symlink_to(file)
