"""A model of transformers', which loads the mapped tensors by its own rules."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from atom_core import registry
from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.formats.weight_format import WeightFormat
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.errors import CheckpointError, cannot_load
from atom_core.layers.context import Context


class TransformersModule(SelfLoading):
    """Claims all of a checkpoint's tensors for a `model_class`. What it cannot run rightly raises CheckpointError."""

    attn_implementation: ClassVar[str | None] = None
    """As transformers names it. None leaves the choice to transformers."""
    num_parameters: int

    def __init__(self, model_class: Any, hf_config: Any, context: Context) -> None:
        super().__init__()
        self.context = context
        self._model_class = model_class
        self._config = hf_config
        self._loaded: list[Any] = []  # in a list, or it would become a part of this module

    def claim(self, claims: Claims, path: str) -> Binder:
        claims.taken.update(claims.stored)

        def bind(fetch: Fetch) -> None:
            self._loaded = [self._load({stored.name: fetch(name) for name, stored in claims.stored.items()})]

        return bind

    def is_needed(self, model: Any, name: str) -> bool:
        """Whether it is an error that this tensor is missing or left over."""
        return True

    def _bound_model(self) -> Any:
        """With random weights, if no checkpoint was bound."""
        (model,) = self._loaded or [self._from_config(self.attn_implementation)]
        return model.eval().requires_grad_(False)

    def _from_config(self, attn_implementation: str | None, **options: Any) -> Any:
        options |= {"dtype": self.context.dtype, "attn_implementation": attn_implementation}
        return self._model_class._from_config(copy.deepcopy(self._config), **options).eval()

    def _load(self, tensors: dict[str, Tensor]) -> Any:
        """transformers would draw at random whatever it does not find."""
        model, report = self._model_class.from_pretrained(
            None,
            config=copy.deepcopy(self._config),
            state_dict=tensors,
            dtype=self.context.dtype,
            attn_implementation=self.attn_implementation,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        problems = {
            "Missing tensors": [name for name in report["missing_keys"] if self.is_needed(model, name)],
            "Misshapen tensors": [name for name, *_ in report["mismatched_keys"]],
            "Unexpected tensors": [name for name in report["unexpected_keys"] if self.is_needed(model, name)],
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
