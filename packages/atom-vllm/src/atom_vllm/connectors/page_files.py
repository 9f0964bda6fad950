"""vLLM's cache on disk has a back end only for GPUs. This one reads and writes the same files from a CPU's memory."""

import ctypes
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from cachetools import LRUCache
from vllm.v1.kv_offload.base import TransferResult
from vllm.v1.kv_offload.fs.worker import FSOffloadingWorker
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from atom_core.errors import UnsupportedError
from atom_core.hosting import prompt_cache
from atom_core.machine import format_bytes
from atom_vllm.log import logger

_REMEMBERED_REQUESTS = 4096


class _Page(NamedTuple):
    """A file, and the addresses and sizes of what it holds: one page of each layer."""

    path: Path
    addresses: list[int]
    sizes: list[int]
    used_ns: int

    def views(self) -> list[memoryview]:
        places = zip(self.addresses, self.sizes, strict=True)
        return [memoryview((ctypes.c_char * size).from_address(address)) for address, size in places]


class PageFiles(FSOffloadingWorker):
    """A load that fails is computed again, and a store that fails is only a later miss."""

    extra_config_keys = frozenset({"max_bytes"})

    def __init__(
        self, file_mapper: Any, blocks_per_file: int, root_dir: str, extra_config: Mapping[str, Any], **_: Any
    ):
        super().__init__(file_mapper, blocks_per_file)
        self.withheld: set[int] = set()
        """The ids of stores whose pages are unsound."""
        self._mapper = file_mapper
        self._folder = Path(root_dir)
        self._limit = prompt_cache.SizeLimit(self._folder.parent, extra_config["max_bytes"])
        self._jobs: dict[int, futures.Future[TransferResult]] = {}
        self._clocks: LRUCache[str, Iterator[int]] = LRUCache(_REMEMBERED_REQUESTS)
        self._reader = futures.ThreadPoolExecutor(1, "atom-read-pages")
        self._writer = futures.ThreadPoolExecutor(1, "atom-write-pages")
        self._writer.submit(self._limit.make_room, 0)
        logger.info("ATOM keeps up to %s of prompts in %s", format_bytes(extra_config["max_bytes"]), self._folder)

    def note_requests(self, loads: Iterable[Any], stores: Iterable[Any]) -> None:
        """Before these jobs are submitted, which does not name their requests.

        The size limit must take a prompt's end before its start, on which the rest depends. So each request has a
        clock that runs backwards, and dates its files in turn, over however many jobs.
        """
        for job, files in [*((job, job.src_spec) for job in loads), *((job, job.dst_spec) for job in stores)]:
            files.atom_clock = self._clocks.setdefault(job.req_id, prompt_cache.chain_dates())

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        if job_id in self.withheld:
            self.withheld.remove(job_id)
            return False
        self._jobs[job_id] = self._writer.submit(self._run, self._store, job_id, device_ptrs, dst_spec)
        return True

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False) -> bool:
        self._jobs[job_id] = self._reader.submit(self._run, self._load, job_id, device_ptrs, src_spec)
        return True

    def submit_io(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("vLLM's way to this call needs a GPU's events, so ATOM replaces its callers.")

    def get_finished(self) -> list[Any]:
        finished = [job_id for job_id, job in self._jobs.items() if job.done()]
        return [self._jobs.pop(job_id).result() for job_id in finished]

    def wait(self, job_ids: set[int]) -> None:
        futures.wait([job for job_id, job in self._jobs.items() if job_id in job_ids])

    def shutdown(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()

    def _run(self, transfer: Callable[[list[_Page]], bool], job_id: int, pointers: Any, files: Any) -> Any:
        start = time.perf_counter()
        succeeded = transfer(list(self._pages(pointers, files)))
        return TransferResult(job_id, succeeded, int(pointers.sizes.sum()), time.perf_counter() - start)

    def _pages(self, pointers: Any, files: Any) -> Iterator[_Page]:
        paths = map(self._mapper.get_file_name, files.keys)
        for group in iter_pointer_groups(pointers, blocks_per_chunk=1):
            end = group.dev_ptr_offset + group.n_data_refs * group.group_size
            for page in range(group.group_size):
                own = slice(group.dev_ptr_offset + page, end, group.group_size)
                addresses = pointers.ptrs[own].tolist()
                yield _Page(Path(next(paths)), addresses, pointers.sizes[own].tolist(), next(files.atom_clock))

    def _load(self, pages: list[_Page]) -> bool:
        """It reads on after a damaged file, so that all of them are deleted and then written anew."""
        damaged = [page for page in pages if not _read(page)]
        if damaged:
            logger.warning("ATOM computes a prompt again: %d of its files are damaged or gone.", len(damaged))
        return not damaged

    def _store(self, pages: list[_Page]) -> bool:
        try:
            prompt_cache.private_folder(self._folder.parent, self._folder.name.removeprefix("atom-"))
            for page in pages:
                if prompt_cache.touch(page.path, page.used_ns):
                    continue
                if not self._limit.make_room(sum(page.sizes)):
                    _warn_once("ATOM keeps no prompts on disk: max_bytes is less than one page.")
                    return False
                self._write(page)
        except (OSError, UnsupportedError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error)
            _warn_once(f"ATOM could not add a prompt to {self._folder}: {cause}")
            return False
        return True

    def _write(self, page: _Page) -> None:
        """If the private folder has just been deleted, this fails and makes no other."""
        for folder in reversed(page.path.relative_to(self._folder).parents[:-1]):
            (self._folder / folder).mkdir(0o700, exist_ok=True)
        prompt_cache.write_page(page.path, page.views(), page.used_ns)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _read(page: _Page) -> bool:
    prompt_cache.touch(page.path, page.used_ns)
    return prompt_cache.read_page(page.path, page.views())
