"""The choice among kernels, with timings that the tests supply."""

import re
from pathlib import Path

import pytest
import torch

from atom_core.decoding.batches import Chunk
from atom_core.kernels import choice
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.checked import probes, tuner
from atom_core.kernels.checked.backend import CheckedKernels
from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import SILU, Expert
from atom_core.kernels.triton import moe
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import TileKind
from atom_core.standalone.pages import PagePool
from atom_core.standalone.rehearsal import rehearse
from tests.support.gpu.models import load
from tests.support.gpu.race import Race


@pytest.fixture
def race(device):
    return Race(device)


def test_the_fastest_right_one_wins_at_each_size_and_is_remembered(race):
    tiles = race.entrant("triton", decode=2, prefill=9)
    wrong_tiles = race.entrant("triton", decode=1, prefill=1, factor=1.1)
    library = race.entrant("library", decode=4, prefill=3)
    backends = library, race.entrant("triton", decode=5, prefill=5, variants=[wrong_tiles, tiles])
    assert race.winners(race.kernels(*backends)) == [tiles, library]
    assert race.num_timed == 6

    race.calls.clear()
    assert race.winners(race.kernels(*backends)) == [tiles, library]
    assert (race.num_timed, len(race.calls)) == (6, 2)


def _forged(file):
    """Says that the wrong kernel is right, and the fastest."""
    text = re.sub(r'("wrong linear[^"]*": )[\d.]+', r"\g<1>0.0", file.read_text())
    assert text != file.read_text()
    file.write_text(text.replace('["first", "first"]', '["wrong", "wrong"]'))


@pytest.mark.parametrize(
    "damage",
    [
        _forged,
        Path.unlink,
        lambda file: file.write_bytes(file.read_bytes()[:90]),
        lambda file: file.write_text("[" * 9999),
    ],
    ids=["edited", "deleted", "cut", "no verdicts"],
)
def test_damaged_verdicts_are_made_again(race, tmp_path, damage):
    backends = race.entrant("first", 2, 2), race.entrant("second", 3, 3), race.entrant("wrong", 1, 1, factor=2)
    race.winners(race.kernels(*backends))
    (file,) = (tmp_path / "cache/atom").iterdir()
    damage(file)
    for _ in range(2):
        assert race.winners(race.kernels(*backends)) == [backends[0]] * 2
        assert race.num_timed == 8


def test_what_there_was_no_time_for_is_timed_at_the_next_start(race):
    wrong = race.entrant("wrong", 1, 1, factor=2)
    slow = race.entrant("slow", 3, 3)
    fast = race.entrant("fast", 2, 2)
    for second_winner, num_timed in ((slow, 4), (fast, 8), (fast, 8)):
        kernels = race.kernels(wrong, slow, fast, tuning_seconds=1e-9)
        assert race.winners(kernels, width=8) == [fast, fast]
        assert race.winners(kernels, width=16) == [second_winner, second_winner]
        assert race.num_timed == num_timed


def test_a_contest_whose_timing_failed_is_not_remembered(race):
    slow = race.entrant("slow", 3, 3)
    fast = race.entrant("fast", 2, 2)
    broken = CheckedKernels([slow, fast], race.device, torch.bfloat16, lambda run: 1 / 0)
    assert race.winners(broken) == [slow, slow]
    assert race.winners(race.kernels(slow, fast)) == [fast, fast]


@pytest.mark.parametrize("page_size", [16, 64])
def test_attention_is_timed_on_the_served_pages_and_not_in_the_rehearsal(race, tiny, monkeypatch, page_size):
    timed = []

    def fastest(self, contest, label, is_right):
        timed.append(contest.op)
        return ["second", "second"]

    kernels = CheckedKernels(
        [race.entrant("first", 1, 1), race.entrant("second", 1, 1)], race.device, torch.float32, id
    )
    monkeypatch.setattr(tuner.Tuner, "_fastest", fastest)
    monkeypatch.setattr(SharedPlan, "of", lambda self, backend: self._on_device)
    monkeypatch.setattr(choice, "choose_kernels", lambda *arguments: kernels)
    model, _ = load(tiny("llama"), race.device)
    rehearse(model, max_requests=2)
    assert "attention" not in timed
    PagePool(model, 2, page_size).run([Chunk([1, 2], 0, [0])])
    assert timed.count("attention") == 1


def test_what_may_be_a_routers_scores_is_not_left_to_timing(race):
    slow = race.entrant("slow", 3, 3)
    fast = race.entrant("fast", 2, 2)
    assert race.winners(race.kernels(slow, fast), dtype=torch.float32) == [slow, slow]


def probe_of_attention(device, step, **capacity):
    """On vLLM's layout, in which a page holds each head's keys and values side by side."""
    plan = SharedPlan(TritonKernels(device, Capacity(**capacity)), "attention_plan", (4, 2, 16, None), 16)
    keys, _ = torch.zeros(3, 2, 16, 128, device=device).transpose(1, 2).chunk(2, dim=-1)
    return keys, probes.Probe({"keys": keys, "plan": plan}, step).arguments


def test_a_probes_cache_is_laid_out_as_the_hosts(device):
    keys, (probed, _) = probe_of_attention(device, probes.STEPS[0])
    assert probed.stride() == keys.stride()


def test_the_timed_steps_take_the_kernels_for_decode_and_for_prompts(device):
    plans = [probe_of_attention(device, step, captures_prompts=True)[1][1] for step in probes.TIMED_STEPS]
    assert [plan.is_decode for plan in plans] == [True, False]


def experts(device, count):
    return [
        Expert(*(Matrix(torch.randn(16, 16, device=device).bfloat16() / 4) for _ in range(3))) for _ in range(count)
    ]


def test_experts_stay_with_one_library(race, device):
    tiles = race.entrant("triton", decode=3, prefill=4)
    triton = race.entrant("triton", decode=2, prefill=5, variants=[tiles])
    kernels = race.kernels(race.entrant("library", decode=9, prefill=1), triton)
    table = kernels.expert_table(experts(device, 4), torch.arange(4, device=device), SILU)
    assert table.choice == (triton, tiles)


def test_the_check_reaches_both_tiles_of_the_experts(device, monkeypatch):
    kinds = set()
    tile = Launcher.tile
    monkeypatch.setattr(Launcher, "tile", lambda self, kind, dtype: kinds.add(kind) or tile(self, kind, dtype))
    kernels = CheckedKernels([TritonKernels(device, Capacity())], device, torch.bfloat16)
    expert_map = torch.tensor([0, 1] + [-1] * 30, device=device)
    assert isinstance(kernels.expert_table(experts(device, 2), expert_map, SILU).table, moe.TritonExperts)
    assert kinds == {TileKind.MOE_FEW_TOKENS, TileKind.MOE}
