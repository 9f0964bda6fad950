"""Formatting that the subcommands share."""

from collections.abc import Iterable, Mapping, Sequence

import click


def progress(message: str) -> None:
    """On standard error, so that the report can be piped."""
    click.echo(f"{message}...", err=True)


def size(count: float) -> str:
    """A number of bytes, in binary units."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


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
