import hashlib
import os
import resource
import shutil
import stat

import pytest
import torch

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.errors import UnsupportedError
from atom_core.hosting import cache_identity, prompt_cache
from atom_core.hosting.source import Source
from atom_core.kernels.cpu import native
from tests.support.models import checkpoints

pytestmark = pytest.mark.usefixtures("own_cache")
DIGEST = "0" * 32


def _identity(folder, dtype=torch.bfloat16, overrides=None, backbone=None, **from_host):
    config = Config(Config.read(folder).values | (overrides or {}))
    model = (backbone or Backbone(device=None)).build(config, dtype)
    return cache_identity.cache_identity(Source(str(folder)), model, **from_host)


def _flip_last_byte(file):
    """The file keeps its inode, its size and its time of modification."""
    status = file.stat()
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_identity_changes_with_what_changes_the_cache_and_with_nothing_else(tiny, tmp_path, monkeypatch):
    original = tiny("llama")
    plain = _identity(original)

    def changed(identity):
        assert (cache_identity.digest_of(identity) == cache_identity.digest_of(plain)) == (identity == plain)
        return {name for name in identity if identity[name] != plain.get(name)}

    def changed_by(variable, value):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            return changed(_identity(original))

    copy = shutil.copytree(original, tmp_path / "another name")
    assert not changed(_identity(copy, backbone=Backbone(max_tokens=7, context_length=99)))
    assert not changed_by("ATOM_THREADS", "1")
    _flip_last_byte(copy / "model.safetensors")
    assert changed(_identity(copy)) == {"weights"}
    assert changed(_identity(original, overrides={"rms_norm_eps": 0.5})) == {"config"}
    assert changed(_identity(original, torch.float16)) == {"dtype", "cache dtype"}
    assert changed(_identity(original, backbone=Backbone(fp8_cache=True))) == {"cache dtype"}
    assert changed(_identity(original, page_size=32)) == {"host page_size"}
    assert changed_by("ATOM_QUANTIZE", "int8") == {"quantize"}
    assert changed_by("ATOM_EXACT_ACTIVATIONS", "1") == {"exact activations"}
    assert changed_by("ATOM_KERNELS", "reference") == {"kernels", "build"}
    if native.runnable_isas() != ["portable"]:
        assert changed_by("ATOM_CPU_ISA", "portable") == {"kernels", "build"}


def test_weights_are_read_again_only_if_they_or_their_note_changed(tiny, tmp_path, monkeypatch):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    reads = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or file_digest(*arguments))
    monkeypatch.setattr(cache_identity, "_SETTLED_NS", 10**18)
    digest = cache_identity.weights_digest(folder)
    monkeypatch.setattr(cache_identity, "_SETTLED_NS", -(10**18))
    assert [cache_identity.weights_digest(folder) for _ in range(3)] == [digest] * 3
    assert len(reads) == 2  # a file that was just written gets no note

    (note,) = (machine.cache_folder() / "digests").iterdir()
    note.write_text(note.read_text()[1:])
    assert cache_identity.weights_digest(folder) == digest
    weights = folder / "model.safetensors"
    changed_ns = weights.stat().st_ctime_ns
    _flip_last_byte(weights)
    while weights.stat().st_ctime_ns == changed_ns:
        weights.chmod(0o600)
    assert cache_identity.weights_digest(folder) != digest


def test_the_folder_is_private_and_is_made_again(tmp_path, monkeypatch):
    root = tmp_path / "cache"
    folder = prompt_cache.private_folder(root, DIGEST)
    prompt_cache.check_folder(folder)
    folder.chmod(0o755)
    assert stat.S_IMODE(prompt_cache.private_folder(root, DIGEST).stat().st_mode) == 0o700
    shutil.rmtree(root)
    assert stat.S_IMODE(prompt_cache.private_folder(root, DIGEST).stat().st_mode) == 0o700

    (root / f"atom-{'1' * 32}").symlink_to(tmp_path)
    with pytest.raises(UnsupportedError, match="is a link"):
        prompt_cache.private_folder(root, "1" * 32)
    (tmp_path / "file").touch()
    with pytest.raises(UnsupportedError, match="file exists"):
        prompt_cache.private_folder(tmp_path / "file", DIGEST)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UnsupportedError, match="belongs to another user"):
        prompt_cache.private_folder(root, DIGEST)


def test_a_damaged_page_is_found_and_deleted(tmp_path):
    if not prompt_cache.seal(tmp_path, "", []):
        pytest.skip("this file system has no extended attributes")
    file = tmp_path / "page"
    content = bytes(range(200))

    def write(path=file):
        prompt_cache.write_page(path, [memoryview(content[:50]), memoryview(content[50:])], 10**9)
        return path

    def read():
        page = bytearray(200)
        return page if prompt_cache.read_page(file, [memoryview(page)]) else None

    write()
    assert read() == content
    assert (list(tmp_path.iterdir()), file.stat().st_mtime) == ([file], 1)
    for damage in (
        lambda: file.write_bytes(content[:-1]),
        lambda: file.write_bytes(content + b"\0"),
        lambda: file.write_bytes(b"\1" + content[1:]),
        lambda: write(tmp_path / "another").replace(file),
        lambda: os.removexattr(file, "user.atom.crc32"),
    ):
        write()
        damage()
        assert read() is None
        assert not file.exists()


def test_a_sound_page_is_never_deleted(tmp_path, monkeypatch):
    file = tmp_path / "page"
    page = [memoryview(bytearray(200))]
    seal = prompt_cache.seal

    def read_and_seal(*arguments):
        assert not prompt_cache.read_page(file, page)
        return seal(*arguments)

    monkeypatch.setattr(prompt_cache, "seal", read_and_seal)
    prompt_cache.write_page(file, page, 0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        was_read = prompt_cache.read_page(file, page)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not was_read
    assert prompt_cache.read_page(file, page)


def test_the_size_limit_covers_every_identity_and_deletes_only_their_oldest_files(tmp_path):
    (tmp_path / "atom-notes").mkdir()
    (tmp_path / "atom-notes/mine").write_bytes(bytes(5000))
    folders = [prompt_cache.private_folder(tmp_path, digit * 32) for digit in "01"]
    limit = prompt_cache.SizeLimit(tmp_path, 3200)
    for number in range(100):
        assert limit.make_room(100)
        file = folders[number >= 10] / str(number) / "page"
        file.parent.mkdir()
        file.write_bytes(bytes(100))
        os.utime(file, (number, number))
        kept = sorted(int(path.name) for folder in folders for path in folder.iterdir())
        assert min(number + 1, 30) <= len(kept) <= 32
        assert kept == list(range(number + 1 - len(kept), number + 1))
    assert not limit.make_room(3201)
    assert (tmp_path / "atom-notes/mine").exists()


def test_the_size_limit_spares_other_users_and_counts_only_what_it_has_deleted(tmp_path, monkeypatch):
    folder = prompt_cache.private_folder(tmp_path, DIGEST)
    for number in range(3):
        (folder / str(number)).write_bytes(bytes(100))
        os.utime(folder / str(number), (number, number))

    def kept():
        prompt_cache.SizeLimit(tmp_path, 250).make_room(0)
        return sorted(file.name for file in folder.iterdir())

    def unlink(file, **_):
        if file.name == "0":
            raise PermissionError
        os.remove(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert kept() == ["0", "1", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(type(folder), "unlink", unlink)
        assert kept() == ["0", "2"]
