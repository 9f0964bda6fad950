import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from atom_core import Runner, machine
from atom_core.machine import Memory
from atom_core.runtime.budget import GIB, cache_budget

MIB = 1 << 20
CGROUPS = {
    "v2, limited by a parent": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 512 * MIB,
        "sys/fs/cgroup/pod/memory.current": 300 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\nactive_file {60 * MIB}\ninactive_file {40 * MIB}",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    },
    "v1, in a container that sees only its own group": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 512 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 300 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 350000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


@pytest.mark.parametrize("kind", CGROUPS)
def test_cgroup_limits(tmp_path, kind):
    root = lay_out(tmp_path, CGROUPS[kind])
    assert machine.usable_memory(root) == Memory(total=512 * MIB, available=312 * MIB)
    assert machine.usable_cores(root) == 3


def test_two_threads_of_a_core_count_once(tmp_path):
    assert machine.usable_cores(tmp_path) == 8
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    assert machine.usable_cores(lay_out(tmp_path, siblings)) == 4


@pytest.mark.parametrize(
    ("value", "cpus", "warns"), [("close", {0}, True), ("false", {0}, False), ("close", set(range(8)), False)]
)
def test_a_binding_that_hides_cores_is_named(tiny, monkeypatch, caplog, value, cpus, warns):
    monkeypatch.setenv("OMP_PROC_BIND", value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    Runner(tiny("llama"))
    assert ("OMP_PROC_BIND leaves ATOM only one core" in caplog.text) is warns


def budget(**options):
    sizes = {"weights": 4, "private": 1, "one_request": 1, "all_requests": 100} | options
    arguments = {name: value if name == "fraction" else value * GIB for name, value in sizes.items()}
    return cache_budget(Memory(total=20 * GIB, available=14 * GIB), **arguments) / GIB


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 2.5),
        ({"all_requests": 2}, 2),
        ({"one_request": 6}, 6),
        ({"one_request": 50}, 9),
        ({"exact": 7}, 7),
        ({"fraction": 0.5}, 5),
    ],
)
def test_cache_budget(options, expected):
    assert budget(**options) == expected


@pytest.mark.parametrize("options", [{"exact": 15}, {"fraction": 0.9}, {"fraction": 0.1}, {"weights": 15}])
def test_cache_that_cannot_fit(options):
    with pytest.raises(MemoryError, match=r"14\.00 GiB is available"):
        budget(**options)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (1, [set(range(8))]),
        (2, [{0, 2, 4, 6}, {1, 3, 5, 7}]),
        (3, [{0, 4}, {2, 6}, {1, 3, 5, 7}]),
        (8, [{0, 4}, {0, 4}, {2, 6}, {2, 6}, {1, 5}, {1, 5}, {3, 7}, {3, 7}]),
    ],
)
def test_ranks_divide_cores_and_keep_to_a_node(tmp_path, monkeypatch, ranks, expected):
    """Two nodes of two cores of two threads, numbered in turns."""
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    assert [machine.cpus_of_rank(rank, ranks, tmp_path) for rank in range(ranks)] == expected


@pytest.mark.parametrize(("ranks", "cpus", "expected"), [(2, {0, 2}, True), (2, {0, 1}, False), (1, {0, 2}, False)])
def test_ranks_that_keep_to_a_node_are_told_apart(tmp_path, monkeypatch, ranks, cpus, expected):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: cpus)
    monkeypatch.setattr(machine, "_ranks_here", ranks)
    for cpu in range(4):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
    assert machine.ranks_divide_nodes(tmp_path) is expected


def test_a_rank_on_its_own_node_copies_its_weights(tiny, monkeypatch):
    mapped = Runner(tiny("llama"))
    monkeypatch.setattr(machine, "ranks_divide_nodes", lambda: True)
    copied = Runner(tiny("llama"))
    assert mapped.model.mapped_weight_bytes > copied.model.mapped_weight_bytes == 0
    assert copied.logits([1, 2, 3]).equal(mapped.logits([1, 2, 3]))


def test_only_threads_that_start_with_late_timers_keep_them():
    def slack():
        return ctypes.CDLL(None).prctl(30)

    usual = slack()
    with ThreadPoolExecutor(1) as pool:
        with machine.late_timers(0.04):
            pool.submit(slack).result()
        assert pool.submit(slack).result() == 40_000_000
    assert slack() == usual
