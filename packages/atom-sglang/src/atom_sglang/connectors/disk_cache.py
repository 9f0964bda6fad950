"""SGLang's hierarchical cache with its file back end, as a prompt cache that outlives a restart."""

import time
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheFile
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.hosting import prompt_cache
from atom_core.hosting.patching import Patch
from atom_sglang.connectors.settings import Disk
from atom_sglang.connectors.staging import StagingPool
from atom_sglang.log import logger

_CACHE = "sglang.srt.mem_cache"
_STAGED_CONTEXTS = 2
"""No more than this many full contexts are on their way at once, since those are in memory twice."""
_REMEMBERED_PAGES = 2**16


def patches(disk: Disk, digest: str, context_length: int) -> Iterator[Patch]:
    """For a scheduler that has loaded the model with this `digest`, and has no radix cache yet."""
    prompt_cache.check_folder(prompt_cache.private_folder(disk.root, digest))
    yield Patch(
        f"{_CACHE}.hybrid_cache.hybrid_pool_assembler:build_kv_host_pool",
        partial(_staging_pool, _STAGED_CONTEXTS * context_length),
        "moves pages to and from the disk without a GPU's kernels",
    )
    yield Patch(
        f"{_CACHE}.storage.backend_factory:StorageBackendFactory.create_backend",
        partial(_storage, disk, digest),
        "keeps each model's pages apart on disk, and checks them",
    )
    yield Patch(
        f"{_CACHE}.unified_radix_cache:UnifiedRadixCache.insert",
        _date_chain,
        "keeps the start of a prompt on disk for longer than its end",
    )
    yield Patch(
        "sglang.srt.managers.scheduler:Scheduler._add_request_to_queue",
        _key_by_adapter,
        "keys pages on disk by a LoRA adapter's contents",
    )
    yield Patch(
        f"{_CACHE}.cpp_utils.native_hash:_load_native_hash_module",
        _shipped_hashes,
        "names pages on disk without a C++ compiler",
        essential=False,
    )
    yield Patch(
        f"{_CACHE}.l2_transfer:_timing_events_supported",
        _no_timing,
        "spares a warning that a CPU cannot time copies",
        essential=False,
    )


class CheckedFiles(HiCacheFile):
    """SGLang's files, in the private folder of one model. One that is damaged is deleted, and so written again."""

    def __init__(self, storage_config: Any, disk: Disk, digest: str) -> None:
        self._make_folder = partial(prompt_cache.private_folder, disk.root, digest)
        self._limit = prompt_cache.SizeLimit(disk.root, disk.max_bytes)
        self._dates: OrderedDict[str, int] = OrderedDict()
        """By hash, since a page is written after its use. Only the scheduler's thread changes it."""
        folder = self._make_folder()
        # SGLang's own limit would count only this model's files. The model's name is no part of its identity.
        extra_config = {"file_storage_path": str(folder), "max_size": 0, "enable_metadata_cache": False}
        super().__init__(replace(storage_config, model_name=None, extra_config=extra_config))
        self.file_path = str(folder)  # SGLang prefers its variable
        self._limit.make_room(0)
        logger.info("ATOM keeps prompts in %s, within %.1f GB for all models.", folder, disk.max_bytes / 1e9)

    def note_use(self, hashes: list[str]) -> None:
        """Dates a whole chain of pages, even those that were found in memory, since the others depend on them."""
        for page, used_ns in zip(hashes, prompt_cache.chain_dates(), strict=False):
            self._dates[page] = used_ns
            self._dates.move_to_end(page)
            for pool in self.registered_pools:
                prompt_cache.touch(self._path(self._log_key(pool, page)), used_ns)
        while len(self._dates) > _REMEMBERED_PAGES:
            self._dates.popitem(last=False)

    def get(self, key: str, target_location: Tensor, target_sizes: Any = None) -> Tensor | None:
        path = self._path(key)
        if prompt_cache.read_page(path, [target_location.numpy().data]):
            return target_location
        logger.warning("ATOM computes a page again, since %s is damaged, gone or unreadable.", path)
        return None

    def set(self, key: str, value: Tensor, target_location: Any = None, target_sizes: Any = None) -> bool:
        path = self._path(key)
        try:
            self._make_folder()
            if not path.exists():
                if not self._limit.make_room(value.nbytes):
                    return False
                prompt_cache.write_page(path, [value.numpy().data], self._date(key))
        except (OSError, UnsupportedError) as error:
            logger.warning("ATOM could not keep a page on disk: %s", error)
            return False
        prompt_cache.touch(path, self._date(key))  # its chain may have grown meanwhile
        return True

    def _date(self, key: str) -> int:
        page, _, _pool = key.partition(".")
        return self._dates.get(page) or time.time_ns()

    def _path(self, key: str) -> Path:
        return Path(self.file_path, f"{self._get_suffixed_key(key)}.bin")


class _ShippedHashes:
    """The hashes of SGLang's Rust extension, in place of the same ones in C++, which it would compile at start."""

    def __init__(self) -> None:
        from sglang.srt.mem_cache.rust_tree_core.extension import bindings

        self._get_hash_str = bindings.get_hash_str

    def get_hash(self, raw: Any, length: int, width: int, is_bigram: bool, prior: Any, page_size: Any) -> Any:
        return self._hash(raw[:length], prior, page_size)

    def get_media_hash(self, raw: Any, length: int, is_bigram: bool, media: Any, prior: Any, page_size: Any) -> Any:
        return self._hash(raw[:length], prior, page_size, media_boundaries=list(media))

    def _hash(self, tokens: Any, prior: bytes | None, page_size: int | None, **media: Any) -> Any:
        """One for each page, or one of all the tokens. Only SGLang's own drafters make bigrams."""
        hashes = self._get_hash_str(array("q", tokens), prior and prior.hex(), page_size or len(tokens), **media)
        return hashes if page_size else hashes[0]


def _shipped_hashes(compile_module: Callable[[], Any]) -> Any:
    try:
        return _ShippedHashes()
    except ImportError:  # this wheel has no such extension
        return compile_module()


def _no_timing(original: Any) -> bool:
    return False


def _staging_pool(
    max_tokens: int, original: Any, *args: Any, kv_pool: Any, page_size: int, pool_label: str = "kv", **kwargs: Any
) -> StagingPool:
    return StagingPool(kv_pool, page_size, max_tokens, pool_label)


def _storage(
    disk: Disk, digest: str, original: Any, cls: type, backend_name: str, storage_config: Any, *args: Any, **kwargs: Any
) -> CheckedFiles:
    return CheckedFiles(storage_config, disk, digest)


def _date_chain(insert: Callable[..., Any], cache: Any, params: Any) -> Any:
    """Each prompt and each answer is inserted, wherever its pages came from."""
    result = insert(cache, params)
    node = result.last_device_node
    if node is not None and cache.enable_storage:
        tree = cache.tree_core
        hashes = [*tree.get_prefix_hash_values(node), *tree.get_hash_values(node)]
        cache.cache_controller.storage_backend.note_use(hashes)
    return result


def _key_by_adapter(add_to_queue: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang's id of an adapter comes from its name and path, or else is new with each load."""
    if req.lora_id:
        lora = scheduler.tp_worker.model_runner.lora_manager.lora_of(req.lora_id)
        req.extra_key = req.extra_key.replace(req.lora_id, f"lora:{lora.digest}")
    return add_to_queue(scheduler, req, *args, **kwargs)
