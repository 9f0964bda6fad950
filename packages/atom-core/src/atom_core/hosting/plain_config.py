"""A config class for the encoders that a host's transformers would know only through their remote code."""

from transformers import CONFIG_MAPPING, PreTrainedConfig


class PlainConfig(PreTrainedConfig):
    """Holds config.json's keys as they are. The core builds the model from the file itself."""


def register(model_type: str) -> None:
    """Unless transformers has a class of its own. A host then needs no --trust-remote-code."""
    if model_type not in CONFIG_MAPPING:
        CONFIG_MAPPING.register(model_type, PlainConfig)
