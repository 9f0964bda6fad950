"""Chooses between a model of ATOM's own and the Transformers back end."""

from typing import Any

from atom_core import registry
from atom_core.checkpoint.config import Config
from atom_core.errors import CheckpointError


def find_row(config: Config) -> registry.Architecture:
    """The checkpoint's own row, or else that of the Transformers back end if transformers defines it."""
    try:
        return registry.find(config.architectures)
    except CheckpointError:
        if decoder_class(config) is None:
            raise
    return registry.TRANSFORMERS_BACKEND


def decoder_class(config: Config) -> Any:
    """transformers' class for a decoder of text, or None. Never by its automatic classes, which hosts change."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.text("model_type", ""))
    if name not in config.architectures[:1] or name.endswith("ForConditionalGeneration"):
        return None
    return getattr(transformers, name)
