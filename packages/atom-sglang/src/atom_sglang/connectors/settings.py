"""Which connectors the user has asked for, and where the cache on disk lies."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from sglang.srt.environ import envs
from sglang.srt.utils.common import human_readable_int

from atom_core.errors import UnsupportedError
from atom_core.hosting import prompt_cache

_EXTRA = "--hicache-storage-backend-extra-config"
# A page is a file on disk, and the least that a transfer sends at once.
_PAGE_SIZE = 64
# SGLang stages reads in nine tenths of this, so a prompt that fills the context still fits.
_STAGING_RATIO = 1.2


def has_disk_cache(args: Any) -> bool:
    """Whether prompts are kept on disk."""
    return bool(args.enable_hierarchical_cache)


def is_disaggregated(args: Any) -> bool:
    """Whether this server only prefills or only decodes."""
    return bool(args.disaggregation_mode != "null")


def has_any(args: Any) -> bool:
    """Whether pages leave the process."""
    return has_disk_cache(args) or is_disaggregated(args)


def resolutions(server_args: Any) -> dict[str, Any]:
    """The arguments that suit a CPU, from the record of what the user gave."""
    if not has_any(server_args):
        return {}
    resolved: dict[str, Any] = {"page_size": server_args.page_size or _PAGE_SIZE}
    if has_disk_cache(server_args):
        # The host's memory is where the cache already lies, and reading a page is always faster than computing it.
        resolved["hicache_host_memory_mode"] = "buffer_only"
        resolved["hicache_ratio"] = _STAGING_RATIO
        resolved["hicache_host_memory_fraction"] = None
        resolved["hicache_storage_prefetch_policy"] = "wait_complete"
    if is_disaggregated(server_args):
        resolved["disaggregation_decode_retraction_backup"] = "cpu_tensor"  # the other kind needs a GPU's kernels
        resolved["skip_server_warmup"] = True  # it would decode from pages that nobody has written
        # A request's limits leave one page of the cache free. With a larger reserve, a long one would wait for ever.
        resolved["num_reserved_decode_tokens"] = resolved["page_size"]
    return resolved


class Disk(NamedTuple):
    """The folder that holds the prompts of all models, and its limit."""

    root: Path
    max_bytes: int


def disk_of(args: Any) -> Disk:
    """From SGLang's flags and variables, in its own order of precedence. It raises for what would be ignored."""
    extra = _extra_config(args)
    folder = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get() or extra.get("file_storage_path")
    root = Path(str(folder or args.file_storage_path or prompt_cache.default_root()))
    if unknown := extra.keys() - {"file_storage_path", "max_size"}:
        raise UnsupportedError(
            f"ATOM does not support {min(unknown)} in {_EXTRA}. Give only max_size, file_storage_path and "
            "prefetch_threshold."
        )
    for variable in (envs.SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE, envs.SGLANG_HICACHE_FILE_BACKEND_EVICTION_RATIO):
        if variable.is_set():
            raise UnsupportedError(f"ATOM limits a prompt cache only by its size. Unset {variable.name}.")
    max_size = extra.get("max_size", envs.SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE.get())
    return Disk(
        root.expanduser().absolute(), prompt_cache.DEFAULT_MAX_BYTES if max_size is None else _bytes_of(max_size)
    )


def _extra_config(args: Any) -> dict[str, Any]:
    """Without the keys that SGLang's controller takes for itself."""
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    try:
        extra, *_ = HybridCacheController.parse_storage_backend_extra_config(args.hicache_storage_backend_extra_config)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise UnsupportedError(f"ATOM cannot read {_EXTRA}: {error}. Give a JSON object.") from None
    return dict(extra)


def _bytes_of(max_size: object) -> int:
    """SGLang would take a size that it cannot read for no limit."""
    try:
        size = int(max_size) if isinstance(max_size, float) else int(human_readable_int(str(max_size)))
    except (argparse.ArgumentTypeError, OverflowError, ValueError):
        size = 0
    if size <= 0:
        raise UnsupportedError(f"ATOM cannot take {max_size!r} for a prompt cache's max_size. Give one such as 20G.")
    return size
