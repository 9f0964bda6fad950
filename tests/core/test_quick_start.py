"""What shortens a host's start must leave the process as sound as it was."""

import threading

import psutil
import pytest

from atom_core.hosting import quick_start
from tests.support.processes import run_python


@pytest.mark.parametrize(
    "event",
    ["gc.collect()", "os.fork() or os._exit(0)", "threading.enumerate()[-1].function()"],
    ids=["collect", "fork", "timer"],
)
def test_the_collector_waits_and_then_resumes(event):
    run_python(f"""
import gc, os, threading
from atom_core.hosting import quick_start
usual = gc.get_threshold()
quick_start.defer_collections()
before = gc.get_stats()
kept = [[] for _ in range(100_000)]
assert gc.get_stats() == before
{event}
assert gc.get_threshold() == usual and gc.isenabled()
""")


def test_a_child_computes_in_parallel_after_its_parent_has():
    run_python("""
import os, signal, torch
from atom_core.hosting import quick_start
torch.set_num_threads(2)
values = torch.ones(1 << 22).exp()
quick_start.prepare_to_fork()
if os.fork() == 0:
    signal.alarm(120)
    values.exp()
    os._exit(0)
assert os.wait()[1] == 0
""")


def test_reading_ahead_goes_on_past_a_missing_file(tmp_path):
    size = 70 << 20
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(size)
    before = psutil.Process().io_counters().read_chars
    quick_start.read_ahead([tmp_path / "missing", tmp_path / "weights"])
    for thread in threading.enumerate():
        if thread.name == "atom-read-ahead":
            thread.join()
    assert psutil.Process().io_counters().read_chars - before >= size
