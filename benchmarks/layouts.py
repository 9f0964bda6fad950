"""What each layout costs a rank: weights, bytes sent, time in collectives, and speed."""

import argparse
import functools
import time
from pathlib import Path

import torch

from atom_core.checkpoint.files import locate
from atom_core.decoding.batches import Chunk
from benchmarks.ranks import Layout, Rank, on_ranks
from benchmarks.workload import BATCH

_LAYOUTS = (
    Layout(),
    Layout(tp=2),
    Layout(tp=2, ep=2),
    Layout(pp=2),
    Layout(dp=2, ep=2, exchange="all_gather"),
    Layout(dp=2, ep=2, exchange="all_to_all"),
    Layout(pcp=2, ep=2),
    Layout(tp=4),
    Layout(dp=4, ep=4),
    Layout(pp=2, tp=2),
)
_STEPS = 10
_UNTIMED = 3


def measure(folder: Path, layout: Layout) -> tuple[float, float, float, float]:
    """Decode steps of one batch, which DP ranks divide."""
    groups = layout.groups()
    rank = Rank(folder, groups, torch.bfloat16, BATCH, 16)
    traffic = [group.traffic for group in (groups.tp, groups.pp, groups.dp, groups.pcp, groups.ep)]
    tokens = torch.randint(rank.model.vocab_size, (_UNTIMED + _STEPS, BATCH), generator=torch.manual_seed(0)).tolist()
    readings = []
    for position, row in enumerate(tokens):
        hidden = rank.run([Chunk(row[i : i + 1], position, [i]) for i in groups.dp.uneven_share(BATCH)])
        if hidden is not None:
            rank.model.logits(hidden)
        readings.append((time.perf_counter(), sum(t.bytes for t in traffic), sum(t.seconds for t in traffic)))
    seconds, sent, waiting = (end - start for start, end in zip(readings[_UNTIMED - 1], readings[-1], strict=True))
    return rank.model.weight_bytes, sent / (_STEPS * BATCH), waiting / seconds, _STEPS * BATCH / seconds


def main() -> None:
    """Prints the table. The layouts take turns, and each figure is a median."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = locate(arguments.model)
    rounds = [
        [on_ranks(layout.ranks, functools.partial(measure, folder, layout)) for layout in _LAYOUTS]
        for _ in range(arguments.rounds)
    ]
    print("| Layout | Weights per rank, MB | Sent per token and rank, kB | Time in collectives | Tokens/s |")
    print("|---|--:|--:|--:|--:|")
    for layout, *results in zip(_LAYOUTS, *rounds, strict=True):
        weights, sent, share, rate = torch.tensor(results).median(dim=0).values.T
        cells = f"{weights.max() / 1e6:.0f} | {sent.mean() / 1e3:.1f} | {share.mean():.0%} | {rate.min():.1f}"
        print(f"| {layout} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
