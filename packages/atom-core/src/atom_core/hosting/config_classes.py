"""Config classes for checkpoints that bring their own as remote code, which a host would otherwise have to trust."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig


class _Section(dict[str, Any]):
    """Hosts read its keys as attributes."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return _Section(self[key]) if isinstance(self[key], dict) else self[key]


class LlamaNemotronConfig(PreTrainedConfig):  # type: ignore[misc]
    """Keeps whatever config.json has. The core reads the file for itself."""

    model_type = "nemotron-nas"

    def __init__(self, block_configs: Any = (), **values: Any) -> None:
        # transformers' constructor looks for these two, to bring RoPE's keys into its own form.
        self.max_position_embeddings = values.pop("max_position_embeddings", 2048)
        self.rope_parameters = values.pop("rope_parameters", None)
        super().__init__(**values)
        self.block_configs = [_Section(block) for block in block_configs]


def register() -> None:
    """Adds them to transformers' `AutoConfig`."""
    AutoConfig.register(LlamaNemotronConfig.model_type, LlamaNemotronConfig, exist_ok=True)
