"""Any other model that transformers defines."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.stored_rope import has_interleaved_rows
from atom_core.checkpoint.transformers_classes import decoder_class
from atom_core.errors import UnsupportedError
from atom_core.kernels.features import Feature
from atom_core.layers.context import Context
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.step import Step
from atom_core.transformers_backend.decoder import TransformersDecoder
from atom_core.transformers_backend.loading import TransformersModule, refusal

# Their frequencies follow the longest sequence of each step, which a shared cache cannot.
_GROWING_ROPE_TYPES = ("dynamic", "longrope")


class OnTransformers(LanguageModel):
    """The Transformers back end. Its steps run transformers' Python, so only single ops are replayed."""

    model: TransformersModule  # type: ignore[assignment]
    not_implemented: ClassVar[Mapping[str, Sequence[Any]]] = {}
    on_transformers = True

    def __init__(self, whole: Config, context: Context) -> None:
        context.require(Feature.PYTHON_IN_STEP, "the Transformers back end")
        groups = context.groups
        if groups.ep.size * groups.pp.size > 1:
            raise UnsupportedError(
                "ATOM runs the Transformers back end only on one rank. Leave out the options for parallel ranks."
            )
        architecture = whole.architectures[0]
        self._model_class = self.find_class(whole)
        if self._model_class is None:
            raise refusal(architecture, "it takes only a decoder or an encoder of text that transformers defines")
        if whole.format_section.values or has_interleaved_rows(whole):
            remedy = "Use the model's unquantized checkpoint, which ATOM_QUANTIZE can round as it loads."
            raise refusal(architecture, "it takes only unquantized safetensors", remedy)
        try:
            self._hf_config = self._model_class.config_class.from_dict(_with_special_floats(whole.values))
        except Exception as error:
            remedy = "Correct config.json, or download it again."
            raise refusal(architecture, f"transformers does not take its config: {error}", remedy) from error
        whole.used_keys.update(_keys_of(self._hf_config.to_dict()))
        rope = getattr(self._hf_config, "rope_parameters", None)
        if kind := next((kind for kind in _GROWING_ROPE_TYPES if repr(kind) in repr(rope)), None):
            raise refusal(architecture, f"it has no RoPE of the type {kind}")
        super().__init__(whole, context)
        if not rope:  # then its positions may be a table
            self.max_length = getattr(self._hf_config, "max_position_embeddings", None)

    def find_class(self, whole: Config) -> Any:
        """transformers' class for the checkpoint, or None."""
        raise NotImplementedError

    @property
    def num_parameters(self) -> int:
        return self.model.num_parameters

    def with_defaults(self, config: Config) -> Config:
        """Under their usual names, which transformers maps to a family's own."""
        sizes = ("num_hidden_layers", "hidden_size", "vocab_size")
        return config.with_values({key: getattr(self._hf_config.get_text_config(), key, None) for key in sizes})

    def holding_threads(self) -> AbstractContextManager[None]:
        """What transformers computes needs torch's threads."""
        return nullcontext()

    def own_name(self, stored_name: str) -> str:
        return stored_name

    def droppable_parts(self) -> Mapping[str, Any]:
        return {}


class TransformersModel(OnTransformers):
    """A decoder on it."""

    model: TransformersDecoder

    def find_class(self, whole: Config) -> Any:
        return decoder_class(whole)

    def build_decoder(self, config: Config, context: Context) -> Any:
        return TransformersDecoder(self._model_class, self._hf_config, context)

    def bind_cache(self, name: str, *tensors: Tensor) -> None:
        super().bind_cache(name, *tensors)
        self.model.forget_caches()

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.logits(hidden)
        self._spoil_if_files_changed(logits)
        return logits

    def _build_lm_head(self) -> None:
        """It is a part of transformers' model."""

    def compute(self, step: Step) -> Tensor:
        buffers = self.context.buffers
        num_tokens = len(step.token_ids)
        hidden: Tensor = self.model(buffers.token_ids(num_tokens), buffers.positions(num_tokens), step)
        return hidden


def _with_special_floats(values: Mapping[str, Any]) -> Any:
    """A copy in which what transformers saves as {"__float__": "Infinity"} is a float again."""

    def decode(section: dict[str, Any]) -> Any:
        return float(section["__float__"]) if section.keys() == {"__float__"} else section

    return json.loads(json.dumps(dict(values)), object_hook=decode)


def _keys_of(values: Mapping[str, Any]) -> set[str]:
    return set(values).union(*(_keys_of(section) for section in values.values() if isinstance(section, dict)))
