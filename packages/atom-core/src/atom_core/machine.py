"""The cores and the memory that this process may really use. In a container that is less than the machine has."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


@dataclass(frozen=True)
class Memory:
    """In bytes. File pages count as available, because the system gives them up when asked."""

    total: int
    available: int


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, capped by any CPU quota. Two threads on one core share its vector units."""
    cpus = root / "sys/devices/system/cpu"
    cores = len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups("cpu", root):
        quota = (
            _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        ).split()
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, cores)


def usable_memory(root: Path = _ROOT) -> Memory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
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
    return Memory(total, min(total, available))


def private_memory() -> int:
    """This process's resident bytes, without the pages of mapped files."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - usage.shared)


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
