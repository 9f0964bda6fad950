"""The chart of whole-model speeds in the README."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workload import COLUMNS, Rates


def draw(results: Mapping[str, Mapping[str, Rates]], path: Path) -> None:
    """A panel for each kind of work, a cluster for each model, and a bar for each program."""
    figure = Figure((10, 3.2), layout="constrained")
    programs = list(next(iter(results.values())))
    for column, (title, panel) in enumerate(zip(COLUMNS, figure.subplots(1, len(COLUMNS)), strict=True)):
        for i, program in enumerate(programs):
            places = [model + (i + 0.5) * 0.85 / len(programs) - 0.425 for model in range(len(results))]
            heights = [rates[program][column] for rates in results.values()]
            bars = panel.bar(places, heights, 0.85 / len(programs), label=None if column else program)
            panel.bar_label(bars, fmt="%.0f", fontsize=7)
        panel.set(title=title, ylabel=None if column else "Tokens per second")
        panel.set_xticks(range(len(results)), list(results))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(programs), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "atom"}):
        figure.savefig(path, metadata={"Date": None})
