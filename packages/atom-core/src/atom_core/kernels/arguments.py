"""The groups of arguments that ops take."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from atom_core.runtime.step import CachePlan


class Capacity(NamedTuple):
    """The most that a step may hold. A back end sizes its plans for this, so that their buffers never move."""

    max_tokens: int = 1
    max_requests: int = 1
    max_context: int = 1
    captures_prompts: bool = False
    """If so, a step with prompts may be padded to as many requests as tokens."""


class LentAttention(NamedTuple):
    """A host's FlashAttention 3."""

    run: Callable[..., object]
    """Has the keywords of `flash_attn_varlen_func`, with `q_v` and `s_aux`."""
    source: str
    """The package and its version, for the log and the self-check's verdicts."""


class LatentShape(NamedTuple):
    """MLA's sizes on this rank. A row of its cache is `kv_lora_rank` channels, then `qk_rope_head_dim`.

    From the first part each head makes a value and the start of a key. The second part ends every head's key.
    """

    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class Growth(NamedTuple):
    """Llama 4's factor for queries, which keeps attention sharp in a long context.

    It is 1 + rate * log(1 + position // period).
    """

    rate: float
    period: int


class Cached(NamedTuple):
    """A cache of one head, which may be compressed, and its plan."""

    rows: Tensor
    """[pages, rows in a page, 1, head_dim]"""
    plan: CachePlan


class Angles(NamedTuple):
    """The cosines and sines that `rope` takes, for queries and for keys. None leaves those as they are."""

    queries: Tensor | None
    keys: Tensor | None
    interleaved: bool = False


class HeadNorms(NamedTuple):
    """The weights [head_dim] of the RMS norms of each query and each key."""

    queries: Tensor
    keys: Tensor
    epsilon: float


class LowRank(NamedTuple):
    """One LoRA's change to some of a matmul's outputs: `scale * x @ down.T @ up`.

    For routed experts, both factors are stacks with a first axis for this rank's experts.
    """

    down: Tensor
    """[rank, in_features]"""
    up: Tensor
    """[rank, the number of those outputs], in the same dtype."""
    scale: float
    lora: int
    first_output: int
    gains: Tensor | None = None
    offsets: Tensor | None = None
    """Both or neither, in float32. Each output, with its change, is multiplied by its gain and then gets its offset."""


class DeltaGates(NamedTuple):
    """A head writes with sigmoid(beta), and decays by exp(-exp(a_log) * softplus(time_step + dt_bias)).

    A decay for each channel of a key, and a `min_log_decay`, need `Feature.DECAY_BY_CHANNEL`.
    """

    betas: Tensor
    """[num_tokens, num_k_heads, group_size]"""
    time_steps: Tensor
    """As `betas`, or by channel [num_tokens, num_v_heads, k_head_dim]."""
    a_log: Tensor
    """[num_v_heads]"""
    dt_bias: Tensor
    """[num_v_heads], or by channel [num_v_heads, k_head_dim]."""
    min_log_decay: float = 0.0
    """Unless it is 0, the decay is exp(min_log_decay * sigmoid(exp(a_log) * (time_step + dt_bias)))."""


class HyperConnectionWeights(NamedTuple):
    """What turns the logits of `hc_pre` into coefficients."""

    base: Tensor
    """A bias for each logit."""
    scales: Tensor
    """One for each kind of logit: pre, and if there are any, post and residual."""
    norm_epsilon: float
    epsilon: float
    sinkhorn_iters: int
