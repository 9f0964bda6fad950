"""Everything but the request that decides the bits in a cache. Engines may share pages only if all of it is equal."""

import contextlib
import hashlib
import importlib
import json
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from atom_core import machine, scratch
from atom_core.checkpoint.json_files import opened
from atom_core.checkpoint.plan import stored_tensors
from atom_core.hosting.source import Source
from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.models.base.language_model import LanguageModel
from atom_core.settings import Settings

_SETTLED_NS = 2 * 10**9
"""File times are coarse, so a file that is younger than this could change again and keep its times."""


def cache_identity(source: Source, model: LanguageModel, **from_host: object) -> dict[str, str]:
    """The parts by name, for a model on a CPU. It need only be planned, and its checkpoint's path plays no part.

    `from_host` is what only the host knows, as values that JSON can hold: its release, the digest of its plugin, its
    page size and layout, its pipeline stages, its image options and its drafter.
    """
    context = model.context
    groups = context.groups
    settings = Settings.from_environment()
    kernels = choose_kernels(torch.device("cpu"), context.dtype)
    isa = kernels.isa if isinstance(kernels, CpuKernels) else None
    parts = {
        "weights": "random" if source.random_weights else weights_digest(source.folder()),
        "config": digest_of(model.config_values),
        "model": type(model).__name__,
        "dtype": context.dtype,
        "cache dtype": context.cache_dtype,
        "context length": context.context_length if model.length_rule else None,
        "images": _processor_digest(source) if model.vision_encoder else None,
        "quantize": settings.quantize,
        "exact activations": settings.exact_activations,
        "kernels": isa or kernels.name,
        "build": digest_of([package_digest("atom_core"), isa and _content_digest(native.library_path(isa))]),
        "torch": f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}",
        "transformers": machine.version_of("transformers"),
        "ranks": f"TP {groups.tp.size}, PCP {groups.pcp.size}, EP {groups.ep.size} in {groups.expert_shards}",
    }
    of_host = {name: json.dumps(value, sort_keys=True) for name, value in from_host.items()}
    return {name: str(value) for name, value in parts.items()} | {f"host {name}": of_host[name] for name in of_host}


def digest_of(value: object) -> str:
    """Names an identity, or any other value that JSON can hold, by 32 hexadecimal digits."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True, default=str).encode()).hexdigest()[:32]


def _plain(value: object) -> object:
    """A user's overrides may mix the types of keys, which JSON cannot sort."""
    return {str(key): _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def package_digest(name: str) -> str:
    """Of a package's Python source, since its version does not change with every commit."""
    root = Path(str(importlib.import_module(name).__file__)).parent
    return digest_of({path.relative_to(root): _content_digest(path) for path in root.rglob("*.py")})


def weights_digest(folder: Path) -> str:
    """Of every byte of the files that hold a checkpoint's tensors. Each file is read only when it is new or changed."""
    files = sorted({tensor.file for tensor in stored_tensors(folder).values()})
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        return digest_of(sorted(pool.map(_remembered_digest, files)))


def _processor_digest(source: Source) -> str:
    """Hosts name an image by its bytes, but the model sees what the processor makes of them."""
    files = source.folder(weights=False, tokenizer=True).glob("*processor_config.json")
    return digest_of({file.name: _content_digest(file) for file in files})


def _content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path) -> str:
    """A program can set a file's time of modification back, but not its time of change."""
    with opened(path) as (file, _):
        status = os.fstat(file.fileno())
        key = digest_of([path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        note = machine.cache_folder() / "digests" / key
        with contextlib.suppress(OSError, ValueError):
            digest, checksum = note.read_text().split()
            if checksum == digest_of([key, digest]):
                return digest
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    if is_settled:
        # Where nothing can be written, the next start reads the file again.
        with contextlib.suppress(OSError), scratch.folder_in(note.parent, key) as folder:
            (folder / key).write_text(f"{digest} {digest_of([key, digest])}")
            (folder / key).replace(note)
    return str(digest)
