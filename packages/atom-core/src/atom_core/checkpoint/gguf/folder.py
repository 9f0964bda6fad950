"""Hosts and tokenizers want a folder. A GGUF file gets one in the cache, with its settings and a link to it."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from atom_core import machine
from atom_core.checkpoint.gguf.header import parts_of, read_header
from atom_core.checkpoint.gguf.settings import model_config
from atom_core.checkpoint.gguf.tokenizer import Vocabulary
from atom_core.checkpoint.names import CONFIG, GENERATION_CONFIG, GGUF_LINK
from atom_core.errors import cannot_load


def folder_for(file: Path, tokenizer: bool) -> Path:
    """Made on first use, and safe to delete. Without `tokenizer` it has no files for one."""
    file = file.absolute()
    folder = machine.cache_folder() / "gguf" / _digest(file, tokenizer)
    if (folder / GGUF_LINK).exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as name:
            _describe(file, Path(name), tokenizer)
            # Each file appears whole, and the link last, so processes may race.
            folder.mkdir(exist_ok=True)
            for made in sorted(Path(name).iterdir(), key=lambda path: path.name == GGUF_LINK):
                made.replace(folder / made.name)
    except OSError as error:
        raise cannot_load(
            f"writing the settings of {file} to {folder} failed: {error.strerror}",
            "Set XDG_CACHE_HOME to a folder that may be written.",
        ) from error
    return folder


def _digest(file: Path, tokenizer: bool) -> str:
    """It changes with the file, and with the code that reads it."""
    statuses = [part.stat() for part in parts_of(file) if part.exists()]
    identity = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    digest = hashlib.sha256(repr((file, identity, tokenizer)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _describe(file: Path, folder: Path, tokenizer: bool) -> None:
    header = read_header(file)
    config = model_config(header)
    token_ids: dict[str, Any] = {}
    if tokenizer or "tokenizer.ggml.tokens" in header.metadata:
        vocabulary = Vocabulary(header)
        token_ids = vocabulary.token_ids()
        if tokenizer:
            vocabulary.save_tokenizer(folder / "tokenizer.json")
            (folder / "tokenizer_config.json").write_text(json.dumps(vocabulary.tokenizer_config()))
    (folder / CONFIG).write_text(json.dumps(config | token_ids))
    (folder / GENERATION_CONFIG).write_text(json.dumps(token_ids))
    (folder / GGUF_LINK).symlink_to(file)
