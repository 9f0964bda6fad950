"""Reads what a host's image processor returns."""

from collections.abc import Mapping
from typing import Any

from atom_core import registry


def grids_in(processed: Mapping[str, Any]) -> Any:
    """The images' grids, or None. Any row's name for them counts, since a host may lend one family's to another."""
    names = {row.host_keys.image_grid for row in registry.architectures().values()}
    return next((value for name, value in processed.items() if name in names), None)
