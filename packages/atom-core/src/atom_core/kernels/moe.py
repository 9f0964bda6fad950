"""What the MoE ops take."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from atom_core.kernels.matrix import Matrix

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    """Experts are ranked by score plus bias, and weighted by score alone."""

    scoring: Scoring = "softmax"
    renormalize: bool = True
    """Make the chosen weights sum to 1, before `scale`."""
    scale: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1
    """Only experts of this many groups may be chosen."""
    best_per_group: int = 1
    """A group is ranked by the sum of this many of its best experts."""
    preset: bool = False
    """The ids are given, and only their weights are wanted."""


@dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(alpha * gate + cubic * gate**3) * (up + up_offset)`. The default is SwiGLU.

    The gate, and up's size, are first capped at `limit`. A `gate_cap` other than 0 turns the leading factor into
    gate_cap * tanh(gate / gate_cap), and `up_cap` does the same for up. Those need `Feature.CAPPED_ACTIVATION`.

    With `squared_relu` it is relu(up) ** 2 instead, which needs `Feature.SQUARED_RELU`. Such an MLP has no gate: it
    gives its up projection in that place too, and a back end need not multiply by it twice.
    """

    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    cubic: float = 0.0
    gate_cap: float = 0.0
    up_cap: float = 0.0
    squared_relu: bool = False


SILU = Activation()
SQUARED_RELU = Activation(squared_relu=True)
# GELU's approximation by tanh (Hendrycks and Gimpel, 2016), since 1 + tanh(x) = 2 * sigmoid(2 * x).
_GELU_ALPHA = 2 * math.sqrt(2 / math.pi)
GELU_TANH = Activation(alpha=_GELU_ALPHA, cubic=0.044715 * _GELU_ALPHA)


class Expert(NamedTuple):
    """A gated MLP: down(activation(gate(x), up(x)))."""

    gate: Matrix
    up: Matrix
    down: Matrix


class Mlp(NamedTuple):
    """A dense gated MLP, which every token goes through."""

    matrices: Expert
    activation: Activation = SILU
    gate_up: Matrix | None = None
    """The first two as one, if the back end's layout has joined them."""


class MlpWorkspace(NamedTuple):
    """Memory that a back end may use, if it runs an `Mlp` as separate ops."""

    gate_up: Tensor
    """[num_tokens, 2 * intermediate_size]"""
    out: Tensor
    """[num_tokens, hidden_size]"""


class ExpertTable:
    """A back end's own form of one layer's experts."""
