"""The chart of whole-model speeds in the README."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workload import COLUMNS, Rates


def draw(results: Mapping[str, Mapping[str, Rates]], path: Path) -> None:
    """A panel for each kind of work, a cluster for each model and precision, and a bar for each program."""
    figure = Figure((10, 1 + 0.4 * len(results)), layout="constrained")
    programs = list(next(iter(results.values())))
    thickness = 0.85 / len(programs)
    panels = figure.subplots(1, len(COLUMNS), sharey=True)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    for column, (title, panel) in enumerate(zip(COLUMNS, panels, strict=True)):
        for i, program in enumerate(programs):
            places = [row + (i + 0.5) * thickness - 0.425 for row in range(len(results))]
            lengths = [rates[program][column] for rates in results.values()]
            bars = panel.barh(places, lengths, thickness, label=None if column else program)
            panel.bar_label(bars, fmt=" %.0f", fontsize=7)
        panel.set(title=title, xlabel="Tokens per second")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(programs), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "atom"}):
        figure.savefig(path, metadata={"Date": None})
