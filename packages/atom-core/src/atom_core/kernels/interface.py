"""The ops. Each writes into tensors that the caller owns, whose innermost stride is 1, and sums in float32.

A paged cache is [pages, page_size, num_kv_heads, head_dim], and what it holds for one token is a row. A compressed
cache has fewer rows in a page than the page has tokens: each row stands for a block of consecutive tokens.

A NaN or an infinity in a cache or an input reaches the tokens that see it, whose results are then not finite, and
no others. No op turns a NaN into a number.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import ClassVar, ParamSpec

import torch
from torch import Tensor

from atom_core.kernels.arguments import (
    Angles,
    Cached,
    DeltaGates,
    Growth,
    HeadNorms,
    HyperConnectionWeights,
    LatentShape,
    LowRank,
)
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.features import Feature
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Mlp, MlpWorkspace, Routing
from atom_core.kernels.recorder import Action, Recorder
from atom_core.kernels.sampling import SamplingKernels
from atom_core.runtime.channel import Channel
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan, PagedBatch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
UNRANKED = -2
"""Fills the `topk_indices` of a token whose index scores are not all finite. Attention then gives that token NaN."""

Arguments = ParamSpec("Arguments")


class Kernels(ABC):
    """A back end's ops. The constructor raises UnavailableError for a device or a dtype that it does not take."""

    name: ClassVar[str]
    features: ClassVar[frozenset[Feature]]
    """Those of the optional ops and arguments that it takes."""
    layout = MemoryLayout()
    sampling = SamplingKernels()
    recorder: Recorder | None = None
    """None if it cannot replay a step."""

    def describe(self) -> str:
        """The name, with any version or instruction set, for the log."""
        return self.name

    def call(self, action: Action) -> None:
        """Run Python between two ops, such as a collective. A replay runs it again at the same place."""
        if self.recorder:
            self.recorder.call(action)
        else:
            action()

    def holding_threads(self) -> AbstractContextManager[None]:
        """Around a run of ops with Python between them, so that a back end need not gather its threads after each.

        Inside it torch may have only one thread.
        """
        return nullcontext()

    def sum_before_next_op(self, x: Tensor, all_reduce: Callable[[Tensor], None], fused: Callable[..., bool]) -> None:
        """`all_reduce` x. If the next op is its `rms_norm`, a back end may leave both to `fused`, a `SumAndNorm`."""
        self.call(lambda: all_reduce(x))

    def channel_bytes(self, num_ranks: int) -> int:
        """The size of a `Channel` for the next two ops, or 0 if the back end lacks them."""
        return 0

    def all_reduce(self, x: Tensor, channel: Channel) -> None:
        """x [rows, width] becomes the sum of every rank's, with the same bits on all of them."""
        raise NotImplementedError

    def all_gather(self, out: Tensor, x: Tensor, channel: Channel) -> None:
        """out [num_ranks, rows, width] gets every rank's x."""
        raise NotImplementedError

    # Each of the ops that follow belongs to a `Feature`.

    def custom(self, op: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """An op that only one family has. `op` lives beside that model, and defines it in torch.

        The CPU runs `atom_custom_NAME` of atom.h in its place, where NAME is the function's.
        """
        raise NotImplementedError(f"The layer that calls {op.__name__} must require Feature.CUSTOM_OPS.")

    def chunked_plan(self, num_heads: int, num_kv_heads: int, page_size: int, chunk_size: int) -> CachePlan:
        """As `attention_plan`, but a token sees back only to the last multiple of `chunk_size`."""
        raise NotImplementedError

    def embed_quantized(self, out: Tensor, table: Matrix, token_ids: Tensor, first_id: int, vocab_size: int) -> None:
        """As `embed_shard`, from the rows of a quantized matrix."""
        raise NotImplementedError

    def add_low_rank(self, out: Tensor, x: Tensor, token_loras: Tensor, updates: Sequence[LowRank]) -> None:
        """After `linear`: adds to each token the updates of its own LoRA, which token_loras [num_tokens] names.

        The updates of one LoRA share no outputs.
        """
        raise NotImplementedError

    def replace_rows(
        self,
        out: Tensor,
        source: Tensor,
        token_loras: Tensor,
        lora: int,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        """Each token of this LoRA takes its row of `source`, which has the dtype of out [num_tokens, width].

        With `rows` [num_tokens] it takes the row that those give it, or none for -1. With `columns`, which has one for
        each of the source's, only those of `out` are written.
        """
        raise NotImplementedError

    def gated_mlp_with_loras(
        self, out: Tensor, x: Tensor, mlp: Mlp, token_loras: Tensor, updates: Sequence[LowRank]
    ) -> None:
        """`gated_mlp` with `add_low_rank` after each matmul. A token with no LoRA gets the bits of `gated_mlp`.

        The updates count the outputs of gate, up and down side by side. Each has gate's, up's, both, or down's.
        """
        raise NotImplementedError

    def moe_with_loras(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | Mlp | None,
        token_loras: Tensor,
        updates: Sequence[LowRank],
        shared_updates: Sequence[LowRank] = (),
    ) -> None:
        """`moe`, or with an `Mlp` `moe_with_shared`, with updates as in `gated_mlp_with_loras`."""
        raise NotImplementedError

    def packed_attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sequence_ends: Tensor,
        scale: float,
        window: int | None = None,
        distance_bias: Tensor | None = None,
    ) -> None:
        """`full_attention` within each of several sequences that lie end to end. Tokens after the last get zeros.

        With a `window`, a token sees only those that are less than that far from it, on either side.
        `distance_bias` [num_heads, 2 * reach + 1] joins the scaled scores. Its columns are for a key's position less
        the query's, from -reach to reach, and keys that lie further away take the nearest column.
        """
        raise NotImplementedError

    def narrow_plan(self, out: CachePlan, plan: CachePlan, wanted: Tensor) -> None:
        """Updates `out`, a plan of the same kind, for a step of only the tokens of `plan` that `wanted` lists.

        Each reads the cache as it would have, and none writes to it. None may be padding, or see ahead in an image.
        """
        raise NotImplementedError

    # The ops that follow are made of others or of torch's, unless a back end has them whole.

    def state_plan(self, max_tokens: int, page_size: int, device: torch.device) -> StatePlan:
        """The plan whose `segments` the recurrent ops take."""
        return StatePlan(max_tokens, page_size, device)

    def plan_decode(
        self, plan: CachePlan, lengths: Tensor, query_starts: Tensor, page_table: Tensor, page_size: int
    ) -> None:
        """Updates the plan for a step of generated tokens. See Feature.PLANS_IN_REPLAY.

        `lengths` [tokens] has each one's position plus 1. The others are as in `PagedBatch`, and may end in requests
        that have no tokens. For a `StatePlan`, no request has several.
        """
        starts = query_starts.unique_consecutive()
        pages_by_token = page_table[: len(starts) - 1].repeat_interleave(starts.diff(), dim=0)
        positions = lengths.long() - 1
        pages = pages_by_token.gather(1, positions[:, None] // page_size)[:, 0].long()
        slots = pages * page_size + positions % page_size
        context_lens = lengths[starts[1:] - 1]
        batch = PagedBatch(starts, context_lens, page_table[: len(context_lens)], slots)
        plan.update(replace(batch, prompt_lens=torch.zeros_like(context_lens)))

    def scale_logits(self, logits: Tensor, cap: float, factor: float) -> None:
        """In place, in float32: cap * tanh(logits / cap) unless the cap is 0, and then the factor."""
        if cap:
            # tanh would hide an overflow.
            logits.copy_((logits / cap).tanh_().mul_(cap).where(logits.isfinite(), torch.nan))
        logits.mul_(factor)

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        """x *= factors, in the shapes of `sigmoid_gate`."""
        x.mul_(factors)

    def embed_shard(self, out: Tensor, table: Tensor, token_ids: Tensor, first_id: int, vocab_size: int) -> None:
        """As `embed`, from a table that starts at `first_id`. The vocabulary's other ids get zeros."""
        elsewhere = (token_ids < first_id) | (token_ids >= first_id + len(table))
        # An id outside the vocabulary stays outside each part of it, so that `embed` refuses it.
        valid = (token_ids >= 0) & (token_ids < vocab_size)
        self.embed(out, table, (token_ids - first_id).masked_fill(elsewhere, 0).where(valid, token_ids))
        out.masked_fill_(elsewhere[:, None], 0)

    def scale(self, out: Tensor, x: Tensor, factor: float = 1.0, addend: Tensor | None = None) -> None:
        """out = x * factor + addend, in the shapes of `rms_norm`. `out` may be either of them."""
        if addend is None:
            torch.mul(x, factor, out=out)
        else:
            torch.add(addend, x, alpha=factor, out=out)

    def gelu(self, x: Tensor, by_tanh: bool = False) -> None:
        """In place, on [num_tokens, dim], in the exact form unless `by_tanh`."""
        torch.ops.aten.gelu_(x, approximate="tanh" if by_tanh else "none")

    def gated_mlp(self, out: Tensor, x: Tensor, mlp: Mlp, gate_up: Tensor) -> None:
        """out [num_tokens, hidden_size] = mlp(x). `gate_up` is as in `MlpWorkspace`."""
        self.linear(gate_up, x, [mlp.gate_up] if mlp.gate_up else [mlp.matrices.gate, mlp.matrices.up])
        gate, up = gate_up.chunk(2, dim=-1)
        self.gated_activation(gate, gate, up, mlp.activation)
        self.linear(out, gate, [mlp.matrices.down])

    def norm_and_rope(self, queries: Tensor, keys: Tensor, norms: HeadNorms | None, angles: Angles) -> None:
        """Any `rms_norm` and then any `rope` of queries and keys, in place."""
        if norms:
            self.rms_norm(queries, queries, norms.queries, norms.epsilon)
            self.rms_norm(keys, keys, norms.keys, norms.epsilon)
        rotations = [(queries, angles.queries), (keys, angles.keys)]
        if angles.queries is angles.keys and (both := _as_one(queries, keys)) is not None:
            rotations = [(both, angles.keys)]
        for heads, cos_sin in rotations:
            if cos_sin is not None:
                self.rope(heads, cos_sin, angles.interleaved)

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None,
        cos_sin: Tensor | None,
        interleaved: bool,
        key_cache: Tensor,
        value_cache: Tensor,
        plan: CachePlan,
    ) -> None:
        """`norm_and_rope` by one set of angles, and `write_cache` of keys and values."""
        self.norm_and_rope(queries, keys, norms, Angles(cos_sin, cos_sin, interleaved))
        self.write_cache(key_cache, keys, plan)
        self.write_cache(value_cache, values, plan)

    def norm_and_rope_latents(
        self, queries: Tensor, rows: Tensor, weight: Tensor, epsilon: float, cos_sin: Tensor | None, interleaved: bool
    ) -> None:
        """`norm_and_rope` for MLA. `queries` are the rotary channels alone, and rows are [num_tokens, 1, width].

        The latent, which is as wide as `weight`, is normalized, and the channels after it are rotated.
        """
        latents, shared_keys = rows.tensor_split([len(weight)], dim=-1)
        self.rms_norm(latents, latents, weight, epsilon)
        if cos_sin is not None:
            self.rope(queries, cos_sin, interleaved)
            self.rope(shared_keys, cos_sin, interleaved)

    def rope_and_cache_latents(
        self,
        queries: Tensor,
        rows: Tensor,
        weight: Tensor,
        epsilon: float,
        cos_sin: Tensor,
        interleaved: bool,
        cache: Tensor,
        plan: CachePlan,
    ) -> None:
        """`norm_and_rope_latents`, and `write_cache` of the rows, which are as wide as the cache."""
        self.norm_and_rope_latents(queries, rows, weight, epsilon, cos_sin, interleaved)
        self.write_cache(cache, rows, plan)

    def moe_with_shared(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Mlp,
        workspace: MlpWorkspace,
    ) -> None:
        """`moe`, which also computes the shared experts."""
        self.gated_mlp(workspace.out, x, shared, workspace.gate_up)
        self.moe(out, x, topk_ids, topk_weights, experts, activation, workspace.out)

    @abstractmethod
    def embed(self, out: Tensor, table: Tensor, token_ids: Tensor) -> None:
        """out [num_tokens, hidden_size] = table[token_ids]. Both are floats, or both int32."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        """x [num_tokens, in_features] times each matrix, side by side in out [num_tokens, their sum]."""

    @abstractmethod
    def quantize(
        self, values: Tensor, scales: Tensor, weight: Tensor, encoding: Encoding, importance: Tensor | None = None
    ) -> None:
        """Round weight [out_features, in_features] to OFFSET_INT4, NONLINEAR4 or OFFSET_INT8, in groups of GROUP.

        `values` is [out_features, bytes] and `scales` is [out_features, groups]. A scale may be negative.
        `importance` [in_features] weighs the squared errors. Without it, it is guessed from all the rows.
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
        """Normalize x, [num_tokens, dim] or [num_tokens, num_heads, dim], and scale by weight [dim]. `out` may be x.

        With a residual, x times `x_scale` is first added to it in place, and the sum is what is normalized.
        """

    @abstractmethod
    def rope_angles(
        self,
        out: Tensor,
        positions: Tensor,
        frequencies: Tensor,
        scale: float,
        axes: Tensor | None = None,
        offset: int = 0,
        growth: Growth | None = None,
    ) -> None:
        """out [num_tokens, 2, num_pairs] = scale times the cosines, then the sines, of position times frequency.

        With `axes` [num_pairs], positions are [num_tokens, num_axes], and each pair takes that of its own axis.
        `offset` is first added to every position. `growth` multiplies the scale, and takes only one axis.
        """

    @abstractmethod
    def rope(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        """Rotate x [num_tokens, num_heads, head_dim] in place, by `cos_sin` from `rope_angles`.

        Channel i pairs with i + num_pairs, or if interleaved 2i with 2i + 1. Channels after the pairs are left alone.
        """

    @abstractmethod
    def gated_activation(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        """out = activation(gate, up), in the shapes of `rms_norm`."""

    @abstractmethod
    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        """The plan that `write_cache` and `attention` take. A `window` counts the token itself."""

    @abstractmethod
    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        """Store rows [num_tokens, num_kv_heads, head_dim] at their slots of a paged cache.

        A compressed cache takes only the last token of each block. An FP8 cache, which only `attention` and dense
        `latent_attention` read, takes the nearest value up to 448, and NaN for what is not finite.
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
        soft_cap: float = 0.0,
    ) -> None:
        """Causal attention over paged caches that already hold this step's tokens.

        `queries` and `out` are [num_tokens, num_heads, head_dim]. Padding tokens get zeros.
        `sinks` [num_heads] are scores that join the softmax and bring no value.
        A `soft_cap` other than 0 turns each key's score into soft_cap * tanh(score / soft_cap).
        """

    @abstractmethod
    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        """Every query [num_tokens, num_heads, head_dim] sees every key [num_keys, num_kv_heads, head_dim]."""

    @abstractmethod
    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        """The plan that `write_cache` and `latent_attention` take. `index_topk` is 0 unless attention is sparse."""

    @abstractmethod
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        kv_b_proj: Matrix,
        plan: CachePlan,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> None:
        """MLA (DeepSeek-V2): `attention` over the keys and values that `kv_b_proj` makes from the cache.

        out: [num_tokens, num_heads, v_head_dim]
        queries: [num_tokens, num_heads, qk_nope_head_dim + qk_rope_head_dim]
        cache: [pages, page_size, 1, kv_lora_rank + qk_rope_head_dim]
        kv_b_proj: [num_heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]

        With `topk_indices`, from `indexer_topk`, a token reads only those rows.
        """

    @abstractmethod
    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        """Choose each token's experts, best first, from logits [num_tokens, num_experts] and bias [num_experts].

        `topk_ids` (int32) and `topk_weights` (float32) are [num_tokens, top_k].
        If any of a token's logits, or of the bias, is not finite, its weights are NaN. Its ids are valid and distinct.
        """

    @abstractmethod
    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        """Made once per layer. `expert_map` [num_experts] gives each id's index in `experts`, or -1 if it is not local.

        With the `activation` that `moe` will get, a back end may copy the weights into a form of its own.
        """

    @abstractmethod
    def moe(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        """out = `shared`, the shared experts' output, plus the weighted sum of each token's local experts.

        `out`, `x` and `shared` are [num_tokens, hidden_size]. `topk_ids` and `topk_weights` come from `route`.
        """

    @abstractmethod
    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        """In the shapes of `rms_norm`, with bias [dim]."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), in the shapes of `rms_norm`. The gate's last dimension may be 1."""

    @abstractmethod
    def indexer_topk(self, topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: Cached) -> None:
        """DeepSeek-V3.2's indexer. int32 topk_indices [num_tokens, index_topk] get the best rows in order, then -1.

        A row's score is the ReLU of its dot products with queries [num_tokens, num_heads, head_dim], summed by
        head_weights [num_tokens, num_heads]. Rows are numbered within their request, and listed by rising number.
        A token that must choose among rows whose scores are not all finite gets UNRANKED throughout.
        """

    @abstractmethod
    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        compressed: Cached | None,
        topk_indices: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        """DeepSeek-V4's attention. Every head has the same keys, which are also the values.

        `queries` and `out` are [num_tokens, num_heads, head_dim]. One softmax covers the last `window` rows of
        `recent`, and the rows of `compressed`: those in `topk_indices`, or else one for each complete block.
        """

    @abstractmethod
    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        """Pool each block of `ratio` tokens: its values, weighted for each channel by a softmax of gates + bias.

        out [num_tokens, head_dim] gets that where a token ends a block, and zeros elsewhere. `gates` is a cache like
        `values`, and `bias` is [ratio, head_dim]. If these three are twice as wide as `out`, blocks overlap:
        the last half of this block's channels is pooled with the first half of those of the block before.
        """

    @abstractmethod
    def causal_conv(self, x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor) -> None:
        """x [num_tokens, num_heads, head_dim] becomes the SiLU of its convolution over time.

        filters: [kernel_size, num_heads, head_dim]
        conv_state: float32 [slots, kernel_size - 1, num_heads, head_dim], each request's last inputs
        segments: a StatePlan's table, whose columns SegmentColumn names
        """

    @abstractmethod
    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        recurrent_state: Tensor,
        segments: Tensor,
    ) -> None:
        """The gated delta rule (Yang et al., 2024), which first scales queries and keys to unit length.

        out: [num_tokens, num_v_heads, v_head_dim]. Padding tokens are not written.
        queries, keys: [num_tokens, num_k_heads, k_head_dim]
        values: [num_tokens, num_k_heads, group_size, v_head_dim]
        recurrent_state: float32 [slots, num_v_heads, k_head_dim, v_head_dim], from the layout's `state_view`
        """

    @abstractmethod
    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, residual: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        """Hyper-connections (Xie et al., 2025): blend the residual's copies into one, and fill `mixing` for `hc_post`.

        `residual` is [num_tokens, hc_mult, hidden_size], and `out` is [num_tokens, hidden_size].
        `logits` are a projection of the residual before its norm. Each token has hc_mult for the blend, and with
        `mixing` another hc_mult for the update and hc_mult * hc_mult for the pairs of copies.
        """

    @abstractmethod
    def hc_post(self, residual: Tensor, update: Tensor, mixing: Tensor) -> None:
        """In place, each copy of the residual becomes a blend of update [num_tokens, hidden_size] and all the copies.

        A token's `mixing` is [1 + hc_mult, hc_mult], flattened: a row for each source and a column for each result.
        """


def _as_one(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of two tensors of [num_tokens, num_heads, head_dim], if the second's heads follow the first's."""
    num_tokens, num_heads, head_dim = first.shape
    is_alike = first.untyped_storage() is second.untyped_storage() and first.stride() == second.stride()
    if not is_alike or second.storage_offset() != first.storage_offset() + num_heads * first.stride(1):
        return None
    return first.as_strided((num_tokens, num_heads + second.shape[1], head_dim), first.stride())
