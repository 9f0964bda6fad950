"""The checkpoint that a host was asked to serve."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from atom_core import registry
from atom_core.backbone import Backbone
from atom_core.checkpoint import token_labels
from atom_core.checkpoint.config import FORMAT_KEYS, Config
from atom_core.checkpoint.files import locate, refuse_lora
from atom_core.checkpoint.formats.quantization_config import read_weight_format
from atom_core.checkpoint.names import CONFIG
from atom_core.checkpoint.plan import StoredBytes, bind_random, plan_load
from atom_core.checkpoint.sentence_transformers.pooling import Pooling
from atom_core.checkpoint.sentence_transformers.text_settings import (
    TextSettings,
    read_text_settings,
    require_chat_template,
)
from atom_core.checkpoint.transformers_classes import find_row
from atom_core.errors import CheckpointError, UnsupportedError, cannot_load
from atom_core.hosting import overrides
from atom_core.kernels import features
from atom_core.layers.pooling import DenseModules
from atom_core.models.base.language_model import LanguageModel

_SCREENED = "atom_screened"
# By the table of transformers that lacks them: kinds of layer that its own classes save.
_SAVED_LAYER_KINDS = {
    "ALLOWED_MLP_LAYER_TYPES": ("hash_moe", "moe"),
    "ALLOWED_LAYER_TYPES": ("hash_moe", "indexed_attention"),
}


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and the checks on it that every plugin makes."""

    model: str
    """A folder or a hub name."""
    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = None
    random_weights: bool = False

    def folder(self, weights: bool = True, tokenizer: bool = False) -> Path:
        return locate(
            self.model,
            revision=self.revision,
            cache_dir=self.cache_dir,
            token=self.token,
            weights=weights,
            tokenizer=tokenizer,
        )

    def screen_config(self, read: Callable[[], Any], read_plain: Callable[[], Any] | None = None) -> Any:
        """The transformers config that the host's `read` returns, judged by the core before the host sees it.

        Otherwise the host's own errors, or its fallback to transformers' model, would come first. The weight format
        is moved out of the host's sight: it would look for GPU kernels, and refuse float32 activations.
        If the user gave overrides, `read_plain` reads without them.
        """
        from atom_core.hosting import config_classes  # which imports transformers

        stored = self.stored_config()
        _allow_saved_layer_kinds()
        _allow_remote_encoder(stored)
        config_classes.register()
        try:
            hf_config = read()
        except Exception:
            if stored is not None:
                _judge(stored)
            raise
        if hasattr(hf_config, _SCREENED):
            return hf_config
        values = _values(stored, hf_config, read_plain)
        # A host reads the same file again for the draft head, under that one's name.
        if registry.head_names().isdisjoint(Config(values).architectures):
            row = _judge(Config(values))
            hf_config.architectures = [self._name_for_hosts(row, values)]
        for config in (hf_config.get_text_config(), hf_config):
            for key in FORMAT_KEYS:
                (config if isinstance(config, dict) else vars(config)).pop(key, None)
        return _marked(hf_config, stored, values)

    def _name_for_hosts(self, row: registry.Architecture, values: Mapping[str, Any]) -> str:
        """Under the name of a model that takes images, a host would not start without an encoder and a processor."""
        if row.text_alias is None:
            return row.alias or row.name
        has_processor = any(self.folder(weights=False, tokenizer=True).glob("*processor_config.json"))
        return row.name if values.get("vision_config") and has_processor else row.text_alias

    def note_config(self, read: Callable[[], Any], read_plain: Callable[[], Any] | None = None) -> Any:
        """As `screen_config`, but it judges and hides nothing, so that the host's own model can still serve."""
        hf_config = read()
        with contextlib.suppress(CheckpointError, UnsupportedError):
            stored = self.stored_config()
            _marked(hf_config, stored, _values(stored, hf_config, read_plain))
        return hf_config

    def check(self, model: LanguageModel, on_gpu: bool = False) -> StoredBytes:
        """Try the load plan. Call this in the host's front process, where an error still reaches the caller.

        Returns the stored size of the weights.
        """
        if on_gpu and model.context.task != "generate":
            raise UnsupportedError("ATOM embeds and classifies only on a CPU.")
        if on_gpu:
            features.require(features.ON_GPU, model.context.needs)
        if on_gpu and model.lacks_vision_encoder:
            raise UnsupportedError("ATOM would serve this model without its images, so it does that only on a CPU.")
        if model.context.task != "generate":
            DenseModules(model.context, model.hidden_size, self.pooling(model).dense)
            self.text_settings()
        if model.audio_encoder:
            model.transcript_rules_in(self.folder(weights=False))
        if self.random_weights:
            return StoredBytes()
        plan = plan_load(model, self.folder())
        if on_gpu:
            features.require(features.ON_GPU, plan.needs)
        return plan.stored_bytes

    def pooling(self, model: LanguageModel) -> Pooling:
        """How a model that embeds or classifies makes its result."""
        return model.pooling_in(self.folder(weights=False, tokenizer=True))

    def text_settings(self) -> TextSettings:
        """How such a model wants its texts."""
        folder = self.folder(weights=False, tokenizer=True)
        settings = read_text_settings(folder)
        if settings.template and "chat_template" not in settings.template.options:
            require_chat_template(folder)
        return settings

    def with_token_labels(self, given: Any, *, pools: bool, tokenizer: str | None = None) -> Any:
        """A user's overrides, with those that make a classifier of a decoder that answers with a token.

        A checkpoint that was saved as a CrossEncoder becomes one only if the host `pools`, since it can also generate.
        """
        if not isinstance(given, Mapping):  # a function
            return given
        if token_labels.NAMED_TOKENS in given:
            from transformers import AutoTokenizer

            folder = self.folder(weights=False, tokenizer=not tokenizer)
            vocabulary = AutoTokenizer.from_pretrained(tokenizer or folder, token=self.token, trust_remote_code=False)
            return token_labels.with_token_ids(given, folder, vocabulary.get_vocab())
        return {**token_labels.stored_overrides(self.folder(weights=False)), **given} if pools else given

    def load(self, model: LanguageModel) -> None:
        if model.audio_encoder:
            model.transcript_rules = model.transcript_rules_in(self.folder(weights=False))
        if self.random_weights:
            bind_random(model, model.context.device, model.context.dtype)
        else:
            plan_load(model, self.folder()).bind(model.context.device)

    def stored_config(self) -> Config | None:
        """config.json, if there is one. It raises for a LoRA adapter's folder, or a file that is too large to parse."""
        folder = self.folder(weights=False)
        refuse_lora(folder)
        return Config.read(folder) if (folder / CONFIG).exists() else None


def _allow_saved_layer_kinds() -> None:
    """A host's own config class, or an older transformers, would reject them. The core checks each layer's kind."""
    from transformers import configuration_utils

    for table, kinds in _SAVED_LAYER_KINDS.items():
        if allowed := getattr(configuration_utils, table, None):
            setattr(configuration_utils, table, tuple(dict.fromkeys((*allowed, *kinds))))


def _allow_remote_encoder(stored: Config | None) -> None:
    """A host would ask to run the checkpoint's code only to read its config. The base class can hold that."""
    row = registry.architectures().get(next(iter(stored.architectures), "")) if stored else None
    if stored and row and registry.Capability.ENCODER in row.capabilities and stored.has("model_type"):
        from transformers import CONFIG_MAPPING, PreTrainedConfig

        if stored.text("model_type") not in CONFIG_MAPPING:
            CONFIG_MAPPING.register(stored.text("model_type"), PreTrainedConfig)


def _values(stored: Config | None, hf_config: Any, read_plain: Callable[[], Any] | None) -> dict[str, Any]:
    values = overrides.values_of(hf_config)
    if stored is None:
        return values
    # A host may have found the weight format in another file.
    found = {key: values[key] for key in FORMAT_KEYS if values.get(key)}
    plain = overrides.values_of(read_plain()) if read_plain else values
    return found | overrides.overlay(stored.values, plain, values)


def _judge(config: Config) -> registry.Architecture:
    row = find_row(config)
    read_weight_format(config)
    return row


def _marked(hf_config: Any, stored: Config | None, values: dict[str, Any]) -> Any:
    """As a string, which survives whatever the host does to its config, and its way to other processes."""
    marks = {"stored": values if stored is None else stored.values, "overridden": values}
    setattr(hf_config, _SCREENED, json.dumps(marks))
    return hf_config


def build_screened(backbone: Backbone, hf_config: Any, dtype: torch.dtype, given: object = None) -> LanguageModel:
    """The model of a config that `Source` has screened. `given` are the user's overrides, in the host's own form."""
    if not hasattr(hf_config, _SCREENED):
        raise cannot_load(f"its {CONFIG} could not be read", "Run `atom inspect` on it for the cause.")
    marks = json.loads(getattr(hf_config, _SCREENED))
    if isinstance(given, Mapping) and given:
        config = Config(overrides.apply(marks["stored"], given))
        changes = given
    else:  # what a function has changed is in the config already
        config = Config(marks["overridden"])
        changes = marks["overridden"] if callable(given) else {}
    model = backbone.build(config, dtype)
    # One stage alone may not read every key.
    if model.context.groups.pp.size == 1:
        overrides.refuse_unused(marks["stored"], changes, config.used_keys)
    return model
