"""The ops. Each writes into tensors that the caller owns, whose innermost stride is 1, and sums in float32.

A NaN or an infinity in a cache or an input reaches the tokens that see it, whose results are then not finite, and
no others. No op turns a NaN into a number.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.runtime.step import CachePlan

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
UNRANKED = -2
"""Fills the selection of a token whose index scores are not all finite. Attention then gives that token NaN."""


class Capacity(NamedTuple):
    """The most that a step may hold. A back end sizes its plans for this, so that their buffers never move."""

    max_tokens: int = 1
    max_requests: int = 1
    max_context: int = 1


class LatentShape(NamedTuple):
    """A latent is `rank` channels, from which each head makes `nope` channels of a key and a value, then `rope`
    channels that end every head's key."""

    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class Cached(NamedTuple):
    """A cache of one head, and its plan. With fewer rows in a page than tokens, each row stands for a run of them."""

    rows: Tensor
    plan: CachePlan


class DeltaGates(NamedTuple):
    """A head writes with sigmoid(beta), and decays by exp(-exp(log_rate) * softplus(step + step_bias))."""

    betas: Tensor
    """[tokens, key heads, group], as are the steps."""
    steps: Tensor
    log_rates: Tensor
    step_bias: Tensor


class HyperConnectionWeights(NamedTuple):
    base: Tensor
    scales: Tensor
    norm_epsilon: float
    epsilon: float
    sinkhorn_iters: int
    """Of Sinkhorn's balancing."""


class Kernels(ABC):
    """A back end. The constructor raises UnavailableError for what it does not take."""

    name: ClassVar[str]

    def describe(self) -> str:
        return self.name

    def uses(self, backend: str) -> bool:
        return backend == self.name

    def takes(self, op: str, *arguments: Any) -> bool:
        """Whether the op runs with arguments of these shapes and types."""
        return True

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        """Whether a product with these rounds its other factor to FP8."""
        return False

    def prepare(self, matrix: Matrix) -> None:  # noqa: B027
        """Called once for each matrix that a model keeps."""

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
        """Round `weight` to OFFSET_INT4 or OFFSET_INT8, in whole groups of GROUP columns. A scale may be negative.

        A group that is not finite gets a scale that is not finite.
        """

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
    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor, limit: float = math.inf) -> None:
        """out = silu(gate) * up, in the shapes of `rms_norm`, after capping gate, and up's size, at `limit`."""

    @abstractmethod
    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        """The plan that `write_cache` and `attention` take."""

    @abstractmethod
    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        """Store rows [tokens, heads, width] at their slots of cache [pages, page_size, heads, width].

        A cache with fewer rows in a page takes only the last token of each run.
        """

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
    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        """The plan that `write_cache` and `latent_attention` take. `selects` is the width of a selection, if any."""

    @abstractmethod
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        up: Matrix,
        plan: CachePlan,
        scale: float,
        selected: Tensor | None = None,
    ) -> None:
        """MLA: `attention` over the keys and values that `up` [heads * (nope + value), rank] makes from the cache.

        With `selected`, from `indexer_topk`, a token reads only those rows.
        """

    @abstractmethod
    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        """Choose each token's experts, best first: ids (int32) and weights (float32) are [tokens, chosen].

        If any of a token's logits, or of the bias, is not finite, its weights are NaN. Its ids are valid and distinct.
        """

    @abstractmethod
    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        """Made once per layer. `expert_map` gives each id's place in `experts`, or -1 if it is elsewhere.

        With the `activation` that `moe` will get, a back end may copy the weights into a form of its own.
        """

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

    @abstractmethod
    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        """In the shapes of `rms_norm`."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), in the shapes of `rms_norm`. The gate may have a width of 1."""

    @abstractmethod
    def indexer_topk(self, selected: Tensor, queries: Tensor, weights: Tensor, keys: Cached) -> None:
        """The indexer: each token's best rows in rising order, then -1. `selected` is int32 [tokens, most].

        A row scores the sum, by weights [tokens, heads], of its rectified products with queries [tokens, heads, width].
        A token that must choose among rows whose scores are not all finite gets UNRANKED throughout.
        """

    @abstractmethod
    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        older: Cached | None,
        selected: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        """Attention to the last `window` rows of `recent`, and to the `selected` rows of `older`, or else all of them.

        Every head has the same keys, which are also the values.
        """

    @abstractmethod
    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        """Where a token ends a run of `len(bias)`, its values weighted by a softmax of gates + bias. Else zeros.

        If they are twice as wide as `out`, it pools the last half of this run with the first half of the run before.
        """

    @abstractmethod
    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
        """x [tokens, heads, width] becomes the SiLU of its convolution over time with taps [count, heads, width].

        `history` is float32 [slots, count - 1, heads, width], and `runs` is a StatePlan's table.
        """

    @abstractmethod
    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        memory: Tensor,
        runs: Tensor,
    ) -> None:
        """The gated delta rule. Values are [tokens, key heads, group, width], and out [tokens, value heads, width].

        `memory` is float32 [slots, value heads, key width, value width]. Padding tokens are not written.
        """

    @abstractmethod
    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, streams: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        """Hyper-connections: blend streams [tokens, n, width] into one, and fill `mixing` for `hc_post`.

        `logits` are a projection of the streams before their norm: n of them, or with `mixing` n * (n + 2).
        """

    @abstractmethod
    def hc_post(self, streams: Tensor, update: Tensor, mixing: Tensor) -> None:
        """Each stream becomes a blend of the update and all streams, by its column of mixing [tokens, (n + 1) * n]."""
