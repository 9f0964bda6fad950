"""Any other encoder that transformers defines.

Each input goes alone through transformers' own forward pass, whose linear layers are ATOM's. So it may have any kind of
attention and of positions, and no result depends on the batch.
"""

import inspect
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer
from atom_core.checkpoint.transformers_classes import encoder_class
from atom_core.layers.context import Context
from atom_core.layers.pooling import Classifier
from atom_core.runtime.step import Step
from atom_core.transformers_backend.loading import TransformersModule
from atom_core.transformers_backend.model import OnTransformers
from atom_core.transformers_backend.modules import ModuleSwaps

_TRIAL_TOKENS = 8


class TransformersEncoder(TransformersModule):
    """Gives each token its last hidden state, or with a classifier its logits, or else those of its whole input."""

    def __init__(self, model_class: Any, hf_config: Any, context: Context) -> None:
        super().__init__(model_class, hf_config, context)
        with self._refusing(), torch.device("meta"):
            outline = self._from_config(None)
        self.num_parameters = outline.num_parameters()
        self.max_length = _longest_input(outline)
        self._width = hf_config.hidden_size if context.task == "embed" else hf_config.num_labels
        takes_types = "token_type_ids" in inspect.signature(outline.forward).parameters
        self._has_token_types = takes_types and getattr(hf_config, "type_vocab_size", 0) > 1

    def is_needed(self, model: Any, name: str) -> bool:
        """Not if it belongs to a head that the task leaves out."""
        part = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
        if self.context.task == "embed" and part.startswith("pooler"):
            return False
        return any(part in dict(parent.named_children()) for parent in (model, model.base_model))

    def shard(self, materializer: Materializer) -> None:
        model = self._bound_model()
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *args, **kwargs: None
        self._loaded = [model]
        with self.context.kernels.holding_threads():
            for module, forward in ModuleSwaps(model, self.context, materializer.matrix).linear_layers.items():
                module.forward = forward
        token_ids = torch.zeros(min(_TRIAL_TOKENS, self.max_length or _TRIAL_TOKENS), dtype=torch.int64)
        with self._refusing(), torch.inference_mode():  # it may need other inputs than text
            self(token_ids, token_ids, [len(token_ids)])

    def forward(self, token_ids: Tensor, token_types: Tensor, sequence_ends: Sequence[int]) -> Tensor:
        (model,) = self._loaded
        out = torch.zeros(len(token_ids), self._width, dtype=torch.float32)
        for start, end in pairwise([0, *sequence_ends]):
            inputs = {"input_ids": token_ids[None, start:end]}
            if self._has_token_types:
                inputs["token_type_ids"] = token_types[None, start:end]
            output = model(**inputs, return_dict=True)
            out[start:end] = (output.last_hidden_state if self.context.task == "embed" else output.logits)[0]
        return out


def _longest_input(outline: Any) -> int | None:
    """A table that has a position for padding is counted as RoBERTa does."""
    num_positions: int | None = getattr(outline.config, "max_position_embeddings", None)
    tables = (module for path, module in outline.named_modules() if path.endswith("embeddings.position_embeddings"))
    padding_id: int | None = getattr(next(tables, None), "padding_idx", None)
    return num_positions if num_positions is None or padding_id is None else num_positions - padding_id - 1


class _Computed(Classifier):
    """transformers' own head has made the logits already."""

    def __init__(self, num_labels: int) -> None:
        super().__init__()
        self.num_labels = num_labels

    def forward(self, logits: Tensor) -> Tensor:
        return logits.where(logits.isfinite(), torch.nan)  # a sigmoid would hide an overflow


class TransformersEncoderModel(OnTransformers):
    """An encoder on the Transformers back end."""

    model: TransformersEncoder
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"is_causal": [False]}
    default_pooling = "first"

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__(whole, context)
        self.max_length = self.model.max_length

    def find_class(self, whole: Config) -> Any:
        return encoder_class(whole)

    def build_decoder(self, config: Config, context: Context) -> Any:
        return TransformersEncoder(self._model_class, self._hf_config, context)

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        return _Computed(self._hf_config.num_labels)

    def compute(self, step: Step) -> Tensor:
        assert step.sequence_ends is not None
        buffers = self.context.buffers
        num_tokens = len(step.token_ids)
        inputs = (buffers.token_ids(num_tokens), buffers.token_types(num_tokens), step.sequence_ends.tolist())
        hidden: Tensor = self.model(*inputs)
        return hidden
