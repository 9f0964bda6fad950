"""Reads what a host's audio processor returns."""

from collections.abc import Mapping
from typing import Any

from atom_core import registry

NO_LORA_WITH_AUDIO = (
    "ATOM does not support LoRA for a model that takes audio. Merge the adapter with PEFT's merge_and_unload."
)


def features_in(processed: Mapping[str, Any]) -> Any:
    """A recording's features, or None."""
    names = {row.host_keys.audio_features for row in registry.architectures().values()}
    return next((value for name, value in processed.items() if name in names), None)
