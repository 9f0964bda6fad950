"""Models that are larger than the memory."""

import subprocess
import sys

import pytest
import torch

from atom_core import CheckpointError, Runner, machine
from atom_core.checkpoint.files import locate
from atom_core.errors import NoRoomError
from atom_core.hosting import startup
from atom_core.layers.moe.experts import Experts
from benchmarks.ranks import Layout
from tests.support.cli import run
from tests.support.core.memory import leave_room, without_half_the_experts
from tests.support.core.parallel import assert_like_one_rank
from tests.support.models import gguf_files, quantization
from tests.support.models.checkpoints import prompt

pytestmark = pytest.mark.usefixtures("own_cache")

PROMPTS = [prompt(length, seed=length) for length in (1, 9, 30)]
LAYERS = {"num_hidden_layers": 5}


def write_gguf(folder, name="qwen3-moe", **sizes):
    metadata, tensors, _ = gguf_files.contents(name, ["Q4_K", "Q6_K", "Q8_0", "Q5_1"], **LAYERS | sizes)
    return gguf_files.write(folder / "model.gguf", metadata, tensors)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("moe"), moe_intermediate_size=256)


def paged_runner(monkeypatch, checkpoint, dtype=torch.bfloat16):
    """Returns one that has all its weights too."""
    whole = Runner(checkpoint, dtype)
    leave_room(monkeypatch, without_half_the_experts(whole.model))
    return Runner(checkpoint, dtype), whole


def assert_same_bits(monkeypatch, checkpoint, dtype=torch.bfloat16):
    paged, whole = paged_runner(monkeypatch, checkpoint, dtype)
    pager = paged.model.pager
    assert whole.model.pager is None
    assert paged.logits(PROMPTS[-1]).equal(whole.logits(PROMPTS[-1]))
    assert paged.generate(PROMPTS, 6) == whole.generate(PROMPTS, 6)
    assert 0 < pager.resident_bytes <= pager.room < pager.bytes / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gguf_file_gives_the_same_bits_and_says_that_it_is_paged(monkeypatch, caplog, moe, dtype):
    assert_same_bits(monkeypatch, moe, dtype)
    (warning,) = caplog.messages
    assert "ATOM is paging the experts" in warning


@pytest.mark.parametrize(
    ("name", "weight_format", "variable"),
    [
        ("deepseek-v3", "compressed int4 asymmetric", None),
        ("qwen3-moe", "gptq reordered", None),
        ("gpt-oss", "mxfp4", None),
        ("qwen3-moe", "fp8 blocks", None),
        ("qwen3-moe", "fp8 blocks", "ATOM_HUGE_PAGES=1"),
        ("qwen3-moe", None, "ATOM_QUANTIZE=int8"),
    ],
)
def test_safetensors_give_the_same_bits(tmp_path, monkeypatch, name, weight_format, variable):
    sizes = {"intermediate_size" if name == "gpt-oss" else "moe_intermediate_size": 256}
    quantized, plain = quantization.save_pair(name, weight_format or "fp8 tensor", tmp_path, **LAYERS | sizes)
    if variable:
        monkeypatch.setenv(*variable.split("="))
    assert_same_bits(monkeypatch, quantized if weight_format else plain)


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(dp=2, ep=2)], ids=str)
def test_ranks_page_their_own_experts(monkeypatch, moe, layout):
    model = Runner(moe, torch.float32).model
    experts = sum(one.weight_bytes for one in model.modules() if isinstance(one, Experts))
    leave_room(monkeypatch, model.weight_bytes - 2 * experts // 3)
    assert_like_one_rank([locate(moe)], [layout])


def test_a_prompt_finds_experts_that_the_one_before_left(monkeypatch, moe):
    """It uses more than fit, which is where evicting the least recently used of all layers would leave it none."""
    paged, _ = paged_runner(monkeypatch, moe)
    pager = paged.model.pager
    paged.logits(PROMPTS[-1])
    hits = []
    fill = pager.fill
    monkeypatch.setattr(pager, "fill", lambda layer, ids: (hits.append(ids & layer.resident), fill(layer, ids)))
    paged.logits(PROMPTS[-1])
    assert hits
    assert all(hits)


def test_the_cache_and_the_experts_share_the_room(monkeypatch, moe):
    paged, _ = paged_runner(monkeypatch, moe)
    pager = paged.model.pager
    paged.logits(PROMPTS[-1])

    def cache_bytes(exact=None, fraction=None):
        return startup.cache_bytes(paged.model, longest=16, requests=1000, page_size=1, exact=exact, fraction=fraction)

    assert 0 < cache_bytes() < pager.room / 10
    assert cache_bytes(exact=pager.spare_bytes) + pager.resident_bytes <= pager.room
    with pytest.raises(NoRoomError, match="one layer's experts leave it"):
        cache_bytes(exact=pager.spare_bytes + 1)
    with pytest.raises(NoRoomError, match="No memory is left"):
        cache_bytes(fraction=0.01)


def test_a_file_that_changes_is_noticed_even_if_all_else_was_copied(tmp_path, monkeypatch, moe):
    file = tmp_path / "model.gguf"
    file.write_bytes(moe.read_bytes())
    monkeypatch.setenv("ATOM_HUGE_PAGES", "1")
    paged, _ = paged_runner(monkeypatch, file)
    with file.open("r+b") as stream:
        stream.truncate(file.stat().st_size // 2)
    with pytest.raises(CheckpointError, match="overwritten, cut or unreadable"):
        paged.logits(PROMPTS[-1])


@pytest.mark.parametrize(("name", "share"), [("llama", 0.8), ("qwen3-moe", 0.15)])
def test_what_paging_cannot_fit_is_refused(tmp_path, monkeypatch, name, share):
    file = write_gguf(tmp_path, name)
    leave_room(monkeypatch, int(share * file.stat().st_size))
    assert run("inspect", file, "--json")["residency"] == "none"
    with pytest.raises(NoRoomError, match="The weights do not fit"):
        Runner(file)


def test_a_model_that_just_fits_is_not_paged(monkeypatch, moe):
    leave_room(monkeypatch, Runner(moe).model.weight_bytes)
    assert Runner(moe).model.pager is None


def test_inspect_tells(monkeypatch, moe):
    assert run("inspect", moe, "--json")["residency"] == "whole"
    leave_room(monkeypatch, moe.stat().st_size // 2)
    assert "experts will be read from the checkpoint" in run("inspect", moe)


def test_memory_that_loading_took_is_not_given_to_the_experts(monkeypatch, moe):
    roomy, _ = paged_runner(monkeypatch, moe)
    before = machine.usable_memory()
    readings = iter([before, machine.Memory(before.total, before.available // 2)])
    monkeypatch.setattr(machine, "usable_memory", lambda: next(readings))
    assert Runner(moe).model.pager.room < roomy.model.pager.room


@pytest.mark.slow
def test_the_resident_memory_stays_within_the_room(tmp_path):
    file = write_gguf(tmp_path, moe_intermediate_size=2048)
    script = f"""
import pytest
from atom_core import Runner, machine
from tests.support.core.memory import leave_room

def private_after_steps(runner):
    runner.generate([list(range(20))], 8)
    machine.trim_heap()
    return machine.private_memory()

leave_room(pytest.MonkeyPatch(), {file.stat().st_size // 2})
first, second = (Runner({str(file)!r}) for _ in range(2))
before = private_after_steps(first)  # so that the threads' scratch memory is resident
print(private_after_steps(second) - before, second.model.pager.room)
"""
    resident, room = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert 0.7 * room < resident < 1.1 * room
