"""A watched file counts as changed when its bytes have, and only then."""

import mmap
import os
import random
import subprocess
import time

import pytest

from atom_core import Runner
from atom_core.checkpoint import watch
from atom_core.checkpoint.notifications import Notifications
from tests.support.models import checkpoints

_PLACE = 1_234_567


def _touch(*options):
    return lambda path: subprocess.run(["touch", *options, path], check=True)


def _write(path, change=1):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, _PLACE)
        os.pwrite(file.fileno(), bytes([byte ^ change]), _PLACE)


def _write_through_a_mapping(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[_PLACE] ^= 1


def _keeping_the_times(change):
    def run(path):
        status = path.stat()
        change(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    return run


HARMLESS = {
    "touch": _touch(),
    "touch to a date": _touch("-d", "2001-01-01"),
    "chmod": lambda path: path.chmod(0o600),
    "a hard link": lambda path: path.with_name("link").hardlink_to(path),
    "a rename": lambda path: path.rename(path.with_name("moved")),
    "opened to write": lambda path: path.open("r+b").close(),
}
HARMFUL = {
    "one bit": _write,
    "one bit, keeping the times": _keeping_the_times(_write),
    "one bit, then touch": lambda path: (_write(path), _touch()(path)),
    "one bit through a mapping": _write_through_a_mapping,
    "a byte more": lambda path: os.truncate(path, path.stat().st_size + 1),
}
# Only the checksums can tell these.
SUBTLE = {
    "the modification time alone": (_touch("-m"), False),
    "the same byte again": (lambda path: _write(path, change=0), False),
    "a mapping, keeping the times": (_keeping_the_times(_write_through_a_mapping), True),
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(random.Random(0).randbytes(3_000_000))
    os.utime(path, (0, 0))
    time.sleep(0.02)  # the clock of a file's times is coarse
    return path


def with_checksums(path):
    files = watch.FileWatch([path])
    files.make_checksums()
    deadline = time.monotonic() + 60
    while not files.has_all_checksums:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return files


@pytest.fixture(params=["checksums", "notifications", "both"])
def files(request, path, monkeypatch):
    """The first is all that a change from another machine meets, and the second all that a load starts with."""
    if request.param == "notifications":
        return watch.FileWatch([path])
    if request.param == "checksums":
        monkeypatch.setattr(Notifications, "collect", lambda self: None)
    return with_checksums(path)


@pytest.mark.parametrize("name", HARMLESS)
def test_what_changes_no_byte_is_no_damage(path, files, name):
    with path.open("rb") as file:
        HARMLESS[name](path)
        assert files.damage() is None
        assert files.damage() is None
        time.sleep(0.02)
        _write(path.with_name(os.readlink(f"/proc/self/fd/{file.fileno()}").rpartition("/")[2]))
    assert "weights was overwritten" in files.damage()


@pytest.mark.parametrize("name", HARMFUL)
def test_a_changed_byte_is_damage(path, files, name):
    HARMFUL[name](path)
    assert "weights was overwritten" in files.damage()


@pytest.mark.parametrize("name", SUBTLE)
def test_with_checksums_only_the_bytes_count(path, name):
    change, is_damage = SUBTLE[name]
    files = with_checksums(path)
    change(path)
    assert bool(files.damage()) == is_damage


def test_a_model_answers_on_after_a_touch(tiny, tmp_path):
    runner = Runner(folder := checkpoints.copy(tiny("llama"), tmp_path))
    before = runner.logits([1, 2, 3])
    _touch()(folder / "model.safetensors")
    assert runner.logits([1, 2, 3]).equal(before)
