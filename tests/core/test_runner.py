"""A Runner's calls never reach each other, and never return garbage."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from atom_core import CheckpointError, Runner
from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import edit_tensors, prompt

PROMPTS = [prompt(20 + seed, seed) for seed in range(4)]


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny("llama"), tmp_path)


@pytest.mark.parametrize("name", ["llama", "deepseek-v32", "qwen3-next"])
def test_live_streams_and_calls_between_their_steps(tiny, name):
    runner = Runner(tiny(name))
    steps = []
    for tokens in zip(*(runner.stream(ids, 8) for ids in PROMPTS), strict=True):
        steps.append(tokens)
        runner.logits(prompt(5))
        runner.generate([prompt(7)], 3)
    assert [list(tokens) for tokens in zip(*steps, strict=True)] == reference.greedy(tiny(name), PROMPTS, 8)


def test_several_threads(tiny):
    runner = Runner(tiny("qwen3-moe"))
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda ids: runner.generate([ids], 20)[0], PROMPTS * 4))
    assert outputs == reference.greedy(tiny("qwen3-moe"), PROMPTS, 20) * 4


def test_float16_overflow_names_its_remedy_and_that_works(folder):
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e6))
    runner = Runner(folder, torch.float16)
    for call in (runner.logits, lambda ids: runner.generate([ids], 2), lambda ids: next(runner.stream(ids, 2))):
        with pytest.raises(FloatingPointError, match=r"overflowed float16.*float32"):
            call(PROMPTS[0])
    assert Runner(folder, torch.float32).generate(PROMPTS, 2) == reference.greedy(folder, PROMPTS, 2)


def test_a_nan_weight_fails_only_the_call_that_meets_it(tiny, folder):
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][198].fill_(torch.nan))
    runner = Runner(folder)
    with pytest.raises(FloatingPointError, match=r"prompt 1.*NaN"):
        runner.generate([[1, 2], [1, 198]], 1)
    assert runner.generate([[1, 2]], 1) == reference.greedy(tiny("llama"), [[1, 2]], 1)


def _other_weights(path):
    other = shutil.copytree(path.parent, path.parent.with_name("other"))
    edit_tensors(other, lambda tensors: [tensor.neg_() for tensor in tensors.values()])
    return other / path.name


def _overwrite_keeping_the_time(path):
    status = path.stat()
    shutil.copyfile(_other_weights(path), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _overwrite_after_a_move(path):
    other = _other_weights(path)
    shutil.copyfile(other, path.rename(path.with_name("moved")))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: shutil.copyfile(_other_weights(path), path),
        _overwrite_keeping_the_time,
        _overwrite_after_a_move,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
    ],
    ids=["overwritten", "overwritten with its old time", "moved and overwritten", "emptied", "cut"],
)
def test_a_file_that_changes_stops_the_answers(folder, damage):
    runner = Runner(folder)
    stream = runner.stream(PROMPTS[0], 8)
    next(stream)
    damage(folder / "model.safetensors")
    for call in (lambda: next(stream), lambda: runner.logits([1])):
        with pytest.raises(CheckpointError, match=r"model\.safetensors was overwritten"):
            call()


@pytest.mark.parametrize(
    "change",
    [lambda path: _other_weights(path).rename(path), os.unlink, lambda path: path.chmod(0o400)],
    ids=["replaced by a rename", "deleted", "made read-only"],
)
def test_changes_that_leave_the_mapped_bytes_alone(folder, change):
    runner = Runner(folder)
    before = runner.logits(PROMPTS[0])
    change(folder / "model.safetensors")
    assert runner.logits(PROMPTS[0]).equal(before)


def test_copied_weights_do_not_need_their_file(folder, monkeypatch):
    monkeypatch.setenv("ATOM_HUGE_PAGES", "1")
    runner = Runner(folder)
    before = runner.logits(PROMPTS[0])
    os.truncate(folder / "model.safetensors", 0)
    assert runner.logits(PROMPTS[0]).equal(before)


def test_a_bus_error_in_another_mapping_still_ends_the_process(folder):
    script = f"""
import atom_core, mmap, resource, tempfile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
runner = atom_core.Runner({str(folder)!r})
with tempfile.TemporaryFile() as file:
    file.truncate(8192)
    mapped = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapped[0]
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGBUS
