"""A loaded LoRA adapter, as a host holds it and names it in a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn


class Factors(NamedTuple):
    """They add `scale * x @ down.T @ up` to some of a layer's outputs. The fields are those of the ops' `LowRank`."""

    down: Tensor
    up: Tensor
    scale: float
    first_output: int = 0
    gains: Tensor | None = None
    offsets: Tensor | None = None


class Replacement(NamedTuple):
    """A weight that takes the place of a layer's own, or of some of its rows."""

    weight: Tensor
    bias: Tensor | None = None
    outputs: Tensor | None = None
    """Of a linear layer: the output that each row gives, if there are only some."""
    row_of_token: Tensor | None = None
    """Of embeddings: int32 [vocab_size, 1], with -1 for the tokens that keep their own."""


@dataclass(frozen=True, eq=False)
class Lora:
    """This rank's part of an adapter, by the layers of the one model that loaded it."""

    factors: Mapping[nn.Module, Sequence[Factors]] = field(default_factory=dict)
    replacements: Mapping[nn.Module, Replacement] = field(default_factory=dict)
    latent_tables: Mapping[nn.Module, Tensor] = field(default_factory=dict)
    """For embeddings with factors: [tokens, rank], whose rows are the inputs of those."""
    digest: str = ""
    """Of the files that it was read from."""

    def changes(self, layer: nn.Module) -> bool:
        return layer in self.factors or layer in self.replacements


class LoraRun(NamedTuple):
    """Consecutive tokens of a step, and their LoRA. None is the base model."""

    lora: Lora | None
    num_tokens: int


def one_row_each(loras: Sequence[Lora | None]) -> list[LoraRun]:
    """For rows that were picked from a step."""
    return [LoraRun(lora, 1) for lora in loras]
