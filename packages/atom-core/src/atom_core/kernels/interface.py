"""The ops. Each writes into tensors that the caller owns, whose innermost stride is 1, and computes in float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.runtime.step import CachePlan

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class UnavailableError(RuntimeError):
    """A back end does not take this device or dtype, or cannot start here."""


class LatentShape(NamedTuple):
    """A latent is `rank` channels, from which each head makes `nope` channels of a key and a value, then `rope`
    channels that end every head's key."""

    heads: int
    rank: int
    nope: int
    rope: int
    value: int


class Kernels(ABC):
    """A back end. The constructor raises UnavailableError for what it does not take."""

    name: ClassVar[str]

    def describe(self) -> str:
        return self.name

    def record(self, ops: Callable[[], object]) -> Callable[[], None] | None:
        """Run `ops`. If possible, return a function that repeats it on the same buffers and plans, without Python."""
        ops()
        return None

    def call(self, action: Callable[[], object]) -> None:
        """Run Python between two ops, such as a collective. A replay runs it again at the same place."""
        action()

    @abstractmethod
    def embed(self, out: Tensor, table: Tensor, ids: Tensor) -> None:
        """out[i] = table[ids[i]]"""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        """The products of x [tokens, inputs] with each matrix, side by side."""

    @abstractmethod
    def quantize(self, values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
        """Round `weight` to OFFSET_INT4 or OFFSET_INT8, in whole groups of GROUP columns. A scale may be negative."""

    @abstractmethod
    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        """Normalize x, [tokens, width] or [tokens, heads, width]; `out` may be x.

        With a residual, x times `x_scale` is first added to it in place, and the sum is what is normalized.
        """

    @abstractmethod
    def rope_angles(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        """out [tokens, 2, pairs] = scale times the cosines, then the sines, of position times frequency."""

    @abstractmethod
    def rope(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        """Rotate x [tokens, heads, width] in place: channel i with i + pairs, or if interleaved 2i with 2i + 1."""

    @abstractmethod
    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor) -> None:
        """out = silu(gate) * up"""

    @abstractmethod
    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        """The plan that `write_cache` and `attention` take."""

    @abstractmethod
    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        """Store rows [tokens, heads, width] at their slots of cache [pages, page_size, heads, width]."""

    @abstractmethod
    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CachePlan,
        scale: float,
        sinks: Tensor | None = None,
    ) -> None:
        """Causal attention of queries [tokens, heads, width] over caches that already hold this step's tokens.

        Padding tokens get zeros. `sinks` [heads] are scores that join the softmax and bring no value.
        """

    @abstractmethod
    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        """Every query sees every key. All are [tokens, heads, width], with as many KV heads or fewer."""

    @abstractmethod
    def latent_plan(self, shape: LatentShape, page_size: int) -> CachePlan:
        """The plan that `write_cache` and `latent_attention` take."""

    @abstractmethod
    def latent_attention(
        self, out: Tensor, queries: Tensor, cache: Tensor, up: Matrix, plan: CachePlan, scale: float
    ) -> None:
        """MLA: `attention` over the keys and values that `up` [heads * (nope + value), rank] makes from the cache."""

    @abstractmethod
    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        """Choose each token's experts, best first: ids (int32) and weights (float32) are [tokens, chosen]."""

    @abstractmethod
    def expert_table(self, experts: Sequence[Expert], expert_map: Tensor) -> ExpertTable:
        """Made once per layer. `expert_map` gives each id's place in `experts`, or -1 if it is elsewhere."""

    @abstractmethod
    def moe(
        self,
        out: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        """out = `shared`, the shared experts' output, plus the weighted sum of each token's local experts."""
