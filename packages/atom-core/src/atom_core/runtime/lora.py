"""A loaded LoRA adapter, as a host holds it and names it in a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn


class Factors(NamedTuple):
    """They add `scale * x @ down.T @ up` to a linear layer's output."""

    down: Tensor
    """[rank, in_features]"""
    up: Tensor
    """[rank, out_features]"""
    scale: float


@dataclass(frozen=True, eq=False)
class Lora:
    """This rank's factors, for the layers of the one model that loaded them."""

    factors: Mapping[nn.Module, Factors]


class LoraRun(NamedTuple):
    """Consecutive tokens of a step, and their LoRA. None is the base model."""

    lora: Lora | None
    num_tokens: int
