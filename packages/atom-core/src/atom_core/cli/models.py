"""The registry, as a table."""

from typing import Any

from atom_core import registry
from atom_core.cli import text


def rows() -> list[dict[str, Any]]:
    """One for each architecture."""
    return [
        {
            "architecture": row.name,
            "capabilities": [str(one.name).lower() for one in row.capabilities],
            "hosts": row.hosts,
        }
        for row in registry.architectures().values()
    ]


def describe(report: list[dict[str, Any]]) -> str:
    """The report, as text."""
    cells = ((row["architecture"], ", ".join(row["capabilities"]), ", ".join(row["hosts"])) for row in report)
    return text.table(("Architecture", "Capabilities", "Hosts"), cells)
