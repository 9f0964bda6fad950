"""Formatting that the subcommands share."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import click

from atom_core.progress import Progress


class TerminalProgress(Progress):
    """On standard error, so that the report can be piped."""

    def stage(self, message: str) -> None:
        click.echo(f"{message}...", err=True)

    @contextlib.contextmanager
    def bar(self, label: str, length: int) -> Iterator[Callable[[int], None]]:
        with click.progressbar(length=length, label=label, file=sys.stderr) as bar:
            yield bar.update


def fields(values: Mapping[str, object]) -> str:
    """Aligned lines of a name and a value."""
    width = max(map(len, values)) + 1
    return "\n".join(f"{name + ':':{width}} {value}" for name, value in values.items())


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown, and aligned for a terminal."""
    cells = [heading, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
