"""Reads how a checkpoint that embeds or classifies wants a text turned into tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from atom_core.checkpoint import limits
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.names import CONFIG, MODULES
from atom_core.checkpoint.sentence_transformers.files import (
    lacks,
    read_model_settings,
    read_optional,
    read_transformer_settings,
    refuse_other_keys,
    require_values,
)
from atom_core.errors import cannot_load

MessageFormat = Literal["flat", "structured", "auto"]

_TOKENIZER_CONFIG = "tokenizer_config.json"
# Each task's output, as transformers names it and as the next module does.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# Arguments for loading, under their old and their new names, and those of them that ATOM honours or has no need of.
_LOADING = {
    **dict.fromkeys(
        ("model_args", "model_kwargs"),
        ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
    ),
    **dict.fromkeys(("config_args", "config_kwargs"), ("trust_remote_code", "use_cache")),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), ("trust_remote_code", "padding_side", "model_max_length")),
}
_TRANSFORMER_KEYS = (
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    "unpad_inputs",
    "backend",
    *_LOADING,
)
# Of a call to the tokenizer. ATOM never pads, which equals any padding that is masked.
_CALL_KEYS = ("max_length", "truncation", "padding", "padding_side", "pad_to_multiple_of", "return_tensors")
_CALL_VALUES: Mapping[str, list[Any]] = {
    "truncation": [True, False, "longest_first", "do_not_truncate"],
    "add_special_tokens": [True],
}
_NOT_FOR_TEMPLATES = ("conversation", "tokenize", "tokenizer_kwargs", "return_dict", "return_assistant_tokens_mask")
_OTHER_MEDIA = ("image", "audio", "video")


@dataclass(frozen=True)
class Template:
    """How a text becomes a chat."""

    message_format: MessageFormat
    """Whether a message's content is a string or a list of parts. With "auto", the template tells."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For transformers' `apply_chat_template`."""
    keeps_ending: bool = True
    """Whether a chat that is cut still ends as the template does."""


@dataclass(frozen=True)
class TextSettings:
    """What happens to a text on its way to the model, besides what tokenizer.json says."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, for a request that chooses one."""
    default_prompt: str = ""
    template: Template | None = None
    lower_case: bool = False
    adds_bos: bool = False
    adds_eos: bool = False
    """The tokenizer's config asks for these two, even where tokenizer.json leaves them out."""
    max_length: int | None = None
    """The longest input that the model was made for."""

    @property
    def changes_text(self) -> bool:
        """Whether the tokenizer alone might give other tokens."""
        return bool(self.default_prompt or self.template or self.lower_case or self.adds_bos or self.adds_eos)

    @property
    def changes_chats(self) -> bool:
        """Whether a host's own rendering of a client's messages would miss any of these."""
        return bool(self.default_prompt or self.lower_case or (self.template and self.template.options))


def read_text_settings(folder: Path) -> TextSettings:
    """Whatever would change the tokens, and ATOM lacks, is refused."""
    transformer = _read_transformer(folder)
    tokenizer = read_optional(folder, _TOKENIZER_CONFIG)
    model = read_model_settings(folder)
    prompts = {name: model.section("prompts").text(name, "") for name in model.section("prompts").values}
    default_name = model.text("default_prompt_name", "")
    # The library always has these two, and they are empty unless the file fills them.
    if default_name not in ("", "query", "document", *prompts):
        raise model.invalid("default_prompt_name", "must be the name of one of the prompts")
    return TextSettings(
        prompts=prompts,
        default_prompt=prompts.get(default_name, "") if default_name else "",
        template=_read_template(transformer),
        lower_case=transformer.flag("do_lower_case", False),
        adds_bos=tokenizer.flag("add_bos_token", False),
        adds_eos=tokenizer.flag("add_eos_token", False),
        max_length=_read_max_length(transformer, tokenizer if _is_from_the_library(folder) else Config({})),
    )


def require_chat_template(folder: Path) -> None:
    """Raises unless the folder's tokenizer has one."""
    if not any(folder.glob("*chat_template*")) and not read_optional(folder, _TOKENIZER_CONFIG).has("chat_template"):
        raise cannot_load("its modality_config asks for a chat template, and its tokenizer has none")


def _read_transformer(folder: Path) -> Config:
    config = read_transformer_settings(folder)
    refuse_other_keys(config, _TRANSFORMER_KEYS)
    require_values(config, {"transformer_task": list(_OUTPUTS), "backend": ["torch"]})
    for key, known in _LOADING.items():
        refuse_other_keys(config.section(key), known)

    method_output, module_output = _OUTPUTS[config.text("transformer_task", "feature-extraction")]
    require_values(config, {"module_output_name": [module_output]})
    modalities = config.section("modality_config")
    if config.has("modality_config") and not (modalities.has("text") or modalities.has("message")):
        raise lacks("a modality_config without text")
    for modality in map(modalities.section, ("text", "message")):
        refuse_other_keys(modality, ("method", "method_output_name", "format"))
        require_values(modality, {"method": ["forward"], "method_output_name": [method_output, [method_output]]})

    processing = config.section("processing_kwargs")
    refuse_other_keys(processing, ("common", "text", "chat_template", *_OTHER_MEDIA))
    for call in map(processing.section, ("common", "text")):
        refuse_other_keys(call, (*_CALL_KEYS, *_CALL_VALUES))
        require_values(call, _CALL_VALUES)
    return config


def _read_template(transformer: Config) -> Template | None:
    modalities = transformer.section("modality_config")
    if not modalities.has("message"):
        return None
    message = modalities.section("message")
    require_values(message, {"format": ["flat", "structured", "auto"]})
    given = transformer.section("processing_kwargs").section("chat_template")
    require_values(given, {"truncation": _CALL_VALUES["truncation"], **{key: [] for key in _NOT_FOR_TEMPLATES}})
    not_options = (*_CALL_KEYS, *_NOT_FOR_TEMPLATES, "restore_suffix")
    options = {key: value for key, value in given.values.items() if key not in not_options}
    return Template(message.values.get("format") or "auto", options, given.flag("restore_suffix", True))


def _is_from_the_library(folder: Path) -> bool:
    """Before version 5.4, a CrossEncoder left its only trace in config.json."""
    return (folder / MODULES).exists() or read_optional(folder, CONFIG).has("sentence_transformers")


def _read_max_length(transformer: Config, tokenizer: Config) -> int | None:
    """The first of the places that hold it. Version 6 saves it only in the tokenizer's config."""
    processing = transformer.section("processing_kwargs")
    is_chat = transformer.section("modality_config").has("message")
    calls = ("chat_template", "text", "common") if is_chat else ("common", "text")
    places = [
        *((processing.section(call), "max_length") for call in calls),
        *((transformer.section(key), "model_max_length") for key in ("tokenizer_args", "processor_kwargs")),
        (transformer, "max_seq_length"),
        (tokenizer, "model_max_length"),
    ]
    for config, key in places:
        if config.has(key):
            length = config.values[key]
            # transformers writes 1e30 for no limit.
            is_unlimited = isinstance(length, int | float) and length > limits.ANY_INTEGER
            return None if is_unlimited else config.integer(key)
    return None
