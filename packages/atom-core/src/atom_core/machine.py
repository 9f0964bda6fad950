"""The cores and the memory that this process may really use. In a container that is less than the machine has."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import TypeVar

import psutil

_T = TypeVar("_T")
_ROOT = Path("/")
_CPUS = "sys/devices/system/cpu"
_SET_TIMER_SLACK = 29
_GET_TIMER_SLACK = 30
_ranks_here = 1


@dataclass(frozen=True)
class Memory:
    """In bytes. File pages count as available, because the system gives them up when asked."""

    total: int
    available: int


def version_of(distribution: str) -> str | None:
    """Without importing it, which may probe a device, or find another package of the same import name."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cache_folder() -> Path:
    """Where ATOM keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "atom")


def claim_share(rank: int, ranks: int) -> None:
    """Become one of `ranks` processes that divide this machine's cores and memory."""
    global _ranks_here
    if ranks == _ranks_here:
        return
    _ranks_here = ranks
    cpus = cpus_of_rank(rank, ranks)
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def cpus_of_rank(rank: int, ranks: int, root: Path = _ROOT) -> set[int]:
    """Whole NUMA nodes, or whole cores of one node. Linux then places the memory that a rank writes on its node."""
    by_node: dict[str, list[set[int]]] = {}
    for core in _cores(root):
        by_node.setdefault(_node_of(min(core), root), []).append(core)
    nodes = _share_of(list(by_node.values()), rank, ranks)
    neighbours = [other for other in range(ranks) if _share_of(list(by_node.values()), other, ranks) == nodes]
    cores = [core for node in nodes for core in node]
    return set().union(*_share_of(cores, neighbours.index(rank), len(neighbours)))


def ranks_divide_nodes(root: Path = _ROOT) -> bool:
    """Whether this process is one of several ranks, and keeps to only some of the machine's NUMA nodes."""
    if _ranks_here == 1:
        return False
    every_node = {node.name for node in (root / _CPUS).glob("cpu*/node*")}
    return bool(every_node - {_node_of(cpu, root) for cpu in os.sched_getaffinity(0)})


def _node_of(cpu: int, root: Path) -> str:
    node = next((root / _CPUS / f"cpu{cpu}").glob("node*"), None)
    return node.name if node else ""


def _share_of(things: list[_T], rank: int, ranks: int) -> list[_T]:
    """At least one, so with more ranks than things some share."""
    first = rank * len(things) // ranks
    return things[first : max(first + 1, (rank + 1) * len(things) // ranks)]


def _cores(root: Path) -> list[set[int]]:
    """The CPUs of the affinity mask, by physical core."""
    cores: dict[str | int, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu, set()).add(cpu)
    return list(cores.values())


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, capped by any CPU quota. Two threads on one core share its vector units."""
    cores = len(_cores(root))
    for group in _cgroups("cpu", root):
        quota = (
            _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        ).split()
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, int(quota[0]) // int(quota[1]) // _ranks_here)
    return max(1, cores)


def openmp_binding() -> str | None:
    """The variable under which OpenMP has bound this thread to one core, as torch loaded. That hides the others."""
    if os.environ.get("OMP_PROC_BIND", "").lower() == "false" or len(_cores(_ROOT)) > 1:
        return None
    return next((name for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY") if os.environ.get(name)), None)


def usable_memory(root: Path = _ROOT) -> Memory:
    """This rank's share of the machine's memory, or of the lowest limit among its cgroups."""
    machine = psutil.virtual_memory()
    total = machine.total
    available = machine.available
    for group in _cgroups("memory", root):
        limits = [_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limit = min((int(text) for text in limits if text.isdecimal()), default=None)
        if limit is None:
            continue
        used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        file_pages = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
        total = min(total, limit)
        available = min(available, max(0, limit - used + file_pages))
    return Memory(total // _ranks_here, min(total, available) // _ranks_here)


def private_memory() -> int:
    """This process's resident bytes, without the pages of mapped files."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - usage.shared)


def trim_heap() -> None:
    """Gives freed memory back. glibc does not use the holes that torch's aligned tensors leave for their equals."""
    ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def late_timers(seconds: float) -> Iterator[None]:
    """Threads that start inside this may time out that much late, so Linux wakes them seldom and together."""
    prctl = ctypes.CDLL(None).prctl
    usual = prctl(_GET_TIMER_SLACK)
    prctl(_SET_TIMER_SLACK, ctypes.c_ulong(round(seconds * 1e9)))
    try:
        yield
    finally:
        prctl(_SET_TIMER_SLACK, ctypes.c_ulong(max(usual, 0)))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Folders of this process's cgroup and of its ancestors, whose limits all apply. Covers cgroups v1 and v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = PurePosixPath(path.lstrip("/"))
        yield from (mount / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def format_bytes(count: float) -> str:
    """A number of bytes, in binary units."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
