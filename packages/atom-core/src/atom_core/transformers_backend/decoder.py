"""A model of transformers', which loads the mapped tensors by its own rules, and runs on ATOM's caches."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from atom_core import registry
from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.formats.weight_format import WeightFormat
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.errors import CheckpointError, cannot_load
from atom_core.layers.context import Context
from atom_core.runtime.step import Step
from atom_core.transformers_backend import attention, probes
from atom_core.transformers_backend.attention_block import find_blocks
from atom_core.transformers_backend.check import check_swaps
from atom_core.transformers_backend.swaps import SwappedModel


class TransformersDecoder(SelfLoading):
    """`model_class` is a decoder with its output layer. What it cannot run rightly raises CheckpointError."""

    def __init__(self, model_class: Any, hf_config: Any, context: Context) -> None:
        super().__init__()
        attention.register()
        probes.register()
        self.context = context
        self._model_class = model_class
        self._config = hf_config
        self._loaded: list[Any] = []  # in a list, or it would become a part of this module
        self._swapped: SwappedModel | None = None
        with self._refusing():
            if not model_class._supports_attention_backend:
                raise NotImplementedError("it does not use transformers' attention interface")
            with torch.device("meta"):
                # This form of the experts reads no data.
                outline = self._from_config(probes.IMPLEMENTATION, experts_implementation="batched_mm")
            _skip_padding_warning(outline)
            self._layers = probes.attention_layers(outline)
        self.num_parameters: int = outline.num_parameters()
        self._caches = [layer.new_cache(context) for layer in self._layers]
        self.caches = nn.ModuleList(self._caches)

    def forget_caches(self) -> None:
        """Once the host has bound others."""
        if self._swapped:
            self._swapped.forget_caches()

    def claim(self, claims: Claims, path: str) -> Binder:
        claims.taken.update(claims.stored)

        def bind(fetch: Fetch) -> None:
            self._loaded = [self._load({stored.name: fetch(name) for name, stored in claims.stored.items()})]

        return bind

    def shard(self, materializer: Materializer) -> None:
        (model,) = self._loaded or [self._from_config(attention.IMPLEMENTATION)]
        model.eval().requires_grad_(False)
        _skip_padding_warning(model)
        with self._refusing():
            blocks = find_blocks(model, self.context.kernels)
            check_swaps(model, self._layers, blocks, self.context)
        with self.context.kernels.holding_threads():  # only now, since the check needs torch's threads
            self._swapped = SwappedModel(model, self.context, self._caches, blocks, materializer.matrix)
            self._swapped.apply(self._swapped.swaps)

    def forward(self, token_ids: Tensor, positions: Tensor, step: Step) -> Tensor:
        assert self._swapped
        return self._swapped.hidden_states(token_ids, positions, step)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._swapped
        return self._swapped.logits(hidden)

    def _from_config(self, attn_implementation: str, **options: Any) -> Any:
        options |= {"dtype": self.context.dtype, "attn_implementation": attn_implementation}
        return self._model_class._from_config(copy.deepcopy(self._config), **options).eval()

    def _load(self, tensors: dict[str, Tensor]) -> Any:
        """transformers would draw at random whatever it does not find."""
        model, report = self._model_class.from_pretrained(
            None,
            config=copy.deepcopy(self._config),
            state_dict=tensors,
            dtype=self.context.dtype,
            attn_implementation=attention.IMPLEMENTATION,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        problems = {
            "Missing tensors": report["missing_keys"],
            "Misshapen tensors": [name for name, *_ in report["mismatched_keys"]],
            "Unexpected tensors": report["unexpected_keys"],
        }
        claims = Claims({}, WeightFormat())
        for kind, names in problems.items():
            for name in sorted(names):
                claims.report(kind, name)
        if claims.problems():
            raise claims.error()
        return model

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """transformers' code may fail in any way on a use that it was not written for."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise refusal(self._model_class.__name__, error) from error


def refusal(architecture: str, cause: object, remedy: str = registry.LISTED_REMEDY) -> CheckpointError:
    """Of a model that the Transformers back end cannot run rightly."""
    if architecture in registry.architectures():
        return cannot_load(
            f"{architecture} was forced onto the Transformers back end, where {cause}",
            "Leave out --model-impl transformers, and ATOM's own code will run it.",
        )
    return cannot_load(
        f"it has no code of its own for {architecture}, and on the Transformers back end {cause}", remedy
    )


def _skip_padding_warning(model: Any) -> None:
    """The warning reads the token ids, which an outline lacks. A padding token in a prompt is a token like any."""
    model.get_decoder().warn_if_padding_and_no_attention_mask = lambda *args, **kwargs: None
