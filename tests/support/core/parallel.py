"""Compares a model on several ranks with the same on one."""

import functools

import torch

from atom_core import Runner
from atom_core.decoding.batches import Chunk
from benchmarks.ranks import Rank, on_ranks
from tests.support.models.checkpoints import prompt

# Each DP rank's chunks, step by step. Sizes recur, so that steps are replayed beside unequal and empty ranks.
_SCHEDULES = [[9, 1, 1, 1, 0, 1, 0, 9], [0, 14, 1, 5, 1, 1, 0, 1], [3, 3, 3, 3, 0, 0, 0, 2], [0, 0, 0, 0, 0, 0, 0, 1]]


def logits_by_dp_rank(folder, groups):
    rank = Rank(folder, groups, torch.float32, 16, 8)
    lengths = _SCHEDULES[groups.dp.rank]
    tokens = prompt(sum(lengths), groups.dp.rank)
    done = 0
    logits = []
    for length in lengths:
        hidden = rank.run([Chunk(tokens[done : done + length], done, range(16))] if length else [])
        done += length
        assert rank.model.context.bounds is None
        if hidden is not None:
            logits.append(rank.model.logits(hidden))
    return groups.dp.rank, torch.cat(logits) if logits else None


def assert_like_one_rank(folders, layouts):
    def work():
        all_groups = [layout.groups() for layout in layouts]
        return {
            (folder, layout): logits_by_dp_rank(folder, groups)
            for folder in folders
            for layout, groups in zip(layouts, all_groups, strict=True)
        }

    @functools.cache
    def expected(folder, dp_rank):
        return Runner(folder, torch.float32).logits(prompt(sum(_SCHEDULES[dp_rank]), dp_rank))

    compared = set()
    for results in on_ranks(layouts[0].ranks, work):
        for (folder, layout), (dp_rank, logits) in results.items():
            if logits is not None:
                assert (logits - expected(folder, dp_rank)).abs().max() < 1e-4, (folder, str(layout))
                compared.add((folder, layout))
    assert len(compared) == len(folders) * len(layouts)
