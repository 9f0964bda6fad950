"""Reads what a host's image processor returns, and checks that the host can place it."""

from collections.abc import Mapping
from typing import Any

from atom_core import registry
from atom_core.errors import cannot_load
from atom_core.models.base.language_model import LanguageModel


def grids_in(processed: Mapping[str, Any]) -> Any:
    """The images' grids, or None. Any row's name for them counts, since a host may lend one family's to another."""
    keys = [row.host_keys.image_grid for row in registry.architectures().values()]
    names = {name for key in keys for name in ([key] if isinstance(key, str) else key)}
    return next((value for name, value in processed.items() if name in names), None)


def require_axes(model: LanguageModel, host_has_axes: bool) -> None:
    """Hosts place images along several axes only if the config says so, and otherwise as if they were text."""
    if model.vision_encoder and model.position_axes and not host_has_axes:
        raise cannot_load(
            "config.json lacks the mrope_section by which images get their positions",
            "Add it to the RoPE parameters as released, or serve with --language-model-only.",
        )
