"""Chooses between a model of ATOM's own and the Transformers back end."""

from typing import Any

from atom_core import registry
from atom_core.checkpoint.config import Config
from atom_core.errors import CheckpointError

# transformers' tables of the classes that each head may have been saved from. The first has the one that runs.
_ENCODER_TABLES = {
    "Model": ("MODEL_MAPPING_NAMES", "MODEL_FOR_MASKED_LM_MAPPING_NAMES", "MODEL_FOR_PRETRAINING_MAPPING_NAMES"),
    "ForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",),
    "ForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",),
}


def find_row(config: Config) -> registry.Architecture:
    """The checkpoint's own row, or else that of the Transformers back end if transformers defines it."""
    try:
        return registry.find(config.architectures)
    except CheckpointError:
        if decoder_class(config) is None and encoder_head(config) is None:
            raise
    return transformers_row(config)


def transformers_row(config: Config) -> registry.Architecture:
    """That of the Transformers back end, for an encoder or else for a decoder."""
    head = encoder_head(config)
    return registry.TRANSFORMERS_BACKEND if head is None else registry.TRANSFORMERS_ENCODERS[head]


def encoder_head(config: Config) -> str | None:
    """The checkpoint's key in `registry.TRANSFORMERS_ENCODERS`, if it is an encoder that transformers defines."""
    from transformers.models.auto import modeling_auto

    model_type = config.text("model_type", "")
    has_decoder = model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if has_decoder or model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return None
    for head, tables in _ENCODER_TABLES.items():
        if any(getattr(modeling_auto, table).get(model_type) in config.architectures[:1] for table in tables):
            # Some families list their decoder as the class for pretraining.
            return None if decoder_class(config) else head
    return None


def encoder_class(config: Config) -> Any:
    """transformers' class for such an encoder. That of one which embeds has no head of pretraining."""
    import transformers
    from transformers.models.auto import modeling_auto

    table, *_ = _ENCODER_TABLES[str(encoder_head(config))]
    names = getattr(modeling_auto, table)[config.text("model_type")]
    return getattr(transformers, names if isinstance(names, str) else names[0])


def decoder_class(config: Config) -> Any:
    """transformers' class for a decoder of text, or None. Never by its automatic classes, which hosts change."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.text("model_type", ""))
    if name not in config.architectures[:1] or name.endswith("ForConditionalGeneration"):
        return None
    return getattr(transformers, name)
