"""The gated delta net (Yang et al., 2024): its short convolution, and its recurrence.

The grid of each kernel is (workers, heads, blocks of channels). Workers take the segments in turn, up to the first
empty one. Short segments go token by token, and long ones in the chunks of delta_chunks.py.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from atom_core.kernels.arguments import DeltaGates
from atom_core.kernels.triton.common import MIN_DOT_SIZE, cdiv, load_float, next_power_of_2, softplus, store_float
from atom_core.kernels.triton.delta_chunks import delta_chunk
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.state_plan import FIRST_TOKEN, NUM_TOKENS, READ_SLOT, SEGMENT_COLUMNS, WRITE_SLOT
from atom_core.kernels.triton.targets import TileKind
from atom_core.kernels.triton.views import HeadView, head_ptr, view

_MOST_RECURRED = 8
"""The longest segment that goes token by token."""


class _Segment(NamedTuple):
    """A row of the table of segments. A negative slot means none."""

    first_token: tl.tensor
    num_tokens: tl.tensor
    read_slot: tl.tensor
    write_slot: tl.tensor


class _FilterView(NamedTuple):
    """[kernel_size, num_heads, head_dim]"""

    ptr: tl.tensor
    tap_stride: int
    head_stride: int


class _ConvStateView(NamedTuple):
    """[slots, kernel_size - 1, num_heads, head_dim]"""

    ptr: tl.tensor
    slot_stride: int
    row_stride: int
    head_stride: int


class _GroupedView(NamedTuple):
    """[num_tokens, num_k_heads, group_size, v_head_dim]"""

    ptr: tl.tensor
    token_stride: int
    head_stride: int
    member_stride: int


class _RecurrentStateView(NamedTuple):
    """[slots, num_v_heads, k_head_dim, v_head_dim]"""

    ptr: tl.tensor
    slot_stride: int
    head_stride: int
    k_stride: int
    v_stride: int


@triton.jit
def _load_segment(segments: tl.tensor, index: tl.tensor, max_segments: tl.tensor) -> _Segment:
    """Past the table's end, an empty one."""
    entry = segments + SEGMENT_COLUMNS * index
    in_table = index < max_segments
    num_tokens = tl.load(entry + NUM_TOKENS, in_table, other=0).to(tl.int32)
    return _Segment(
        first_token=tl.load(entry + FIRST_TOKEN, in_table, other=0),
        num_tokens=num_tokens,
        read_slot=tl.load(entry + READ_SLOT, in_table, other=0),
        write_slot=tl.load(entry + WRITE_SLOT, in_table, other=0),
    )


@triton.jit
def _conv_state_ptr(state: _ConvStateView, slot: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    slot_start = state.ptr + slot.to(tl.int64) * state.slot_stride
    return slot_start + row.to(tl.int64) * state.row_stride + head * state.head_stride


@triton.jit
def _load_conv_inputs(
    x: HeadView,
    conv_state: _ConvStateView,
    segment: _Segment,
    time: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
) -> tl.tensor:
    """`time` counts from the segment's first token. Earlier inputs come from the state, or else are zero."""
    state_ptrs = _conv_state_ptr(conv_state, segment.read_slot, time + KERNEL_SIZE - 1, head) + channel
    from_step = load_float(head_ptr(x, segment.first_token + time, head) + channel, mask & (time >= 0))
    from_state = load_float(state_ptrs, mask & (time < 0) & (segment.read_slot >= 0))
    return from_step + from_state


@triton.jit(do_not_specialize=["max_segments"])
def _convolve(
    x: HeadView,
    filters: _FilterView,
    conv_state: _ConvStateView,
    segments: tl.tensor,
    max_segments: tl.tensor,
    KERNEL_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A depthwise causal convolution and its SiLU, in place. The segment's last inputs become its new state."""
    index = tl.program_id(0)
    head = tl.program_id(1)
    channel = (tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM))[None, :]
    state_row = tl.arange(0, BLOCK_STATE)[:, None]
    segment = _load_segment(segments, index, max_segments)
    while segment.num_tokens > 0:
        # Read now, before the results replace the inputs.
        state_mask = (state_row < KERNEL_SIZE - 1) & (channel < HEAD_DIM)
        state_time = segment.num_tokens - (KERNEL_SIZE - 1) + state_row
        new_state = _load_conv_inputs(x, conv_state, segment, state_time, head, channel, state_mask, KERNEL_SIZE)

        # From the end, since each token reads those before it.
        for num_done in range(0, segment.num_tokens, BLOCK_TOKENS):
            time = (segment.num_tokens - num_done - BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
            mask = (time >= 0) & (channel < HEAD_DIM)
            acc = tl.zeros((BLOCK_TOKENS, BLOCK_DIM), tl.float32)
            for tap in tl.static_range(KERNEL_SIZE):
                weight_ptrs = filters.ptr + tap * filters.tap_stride + head * filters.head_stride + channel
                weight = load_float(weight_ptrs, channel < HEAD_DIM)
                tap_time = time + tap - (KERNEL_SIZE - 1)
                acc += weight * _load_conv_inputs(x, conv_state, segment, tap_time, head, channel, mask, KERNEL_SIZE)
            tl.debug_barrier()  # every thread has read its inputs
            store_float(head_ptr(x, segment.first_token + time, head) + channel, acc * tl.sigmoid(acc), mask)

        state_ptrs = _conv_state_ptr(conv_state, segment.write_slot, state_row, head) + channel
        tl.store(state_ptrs, new_state, state_mask & (segment.write_slot >= 0))
        index += tl.num_programs(0)
        segment = _load_segment(segments, index, max_segments)


def causal_conv(launch: Launcher, x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor) -> None:
    """`Kernels.causal_conv`."""
    num_tokens, num_heads, head_dim = x.shape
    kernel_size = len(filters)
    num_workers = min(num_tokens, cdiv(launch.target.num_sms, num_heads))
    block_dim = min(next_power_of_2(head_dim), 64)
    launch(
        _convolve,
        grid=(num_workers, num_heads, cdiv(head_dim, block_dim)),
        x=view(HeadView, x),
        filters=view(_FilterView, filters.contiguous()),
        conv_state=view(_ConvStateView, conv_state),
        segments=segments,
        max_segments=min(num_tokens, len(segments)),
        KERNEL_SIZE=kernel_size,
        HEAD_DIM=head_dim,
        BLOCK_STATE=next_power_of_2(kernel_size - 1),
        BLOCK_TOKENS=16,
        BLOCK_DIM=block_dim,
    )


@triton.jit
def _load_normalized(vectors: tl.tensor, mask: tl.tensor, K_DIM: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Queries or keys at unit length, from a pointer to one or from a column of pointers."""
    channel = tl.arange(0, BLOCK_K)
    x = load_float(vectors + channel, mask & (channel < K_DIM))
    return x * tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) + 1e-6)


@triton.jit
def _recurrent_state_ptr(state: _RecurrentStateView, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return state.ptr + slot.to(tl.int64) * state.slot_stride + head.to(tl.int64) * state.head_stride


@triton.jit(do_not_specialize=["max_segments"])
def _recur(
    out: HeadView,
    queries: HeadView,
    keys: HeadView,
    values: _GroupedView,
    betas: HeadView,
    time_steps: HeadView,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    recurrent_state: _RecurrentStateView,
    segments: tl.tensor,
    max_segments: tl.tensor,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    MOST_RECURRED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """The gated delta rule. A program keeps [K_DIM, BLOCK_V] of one value head's state in registers for a segment.

    With a CHUNK of 1 it takes the segments of up to MOST_RECURRED tokens, and otherwise the longer ones.
    """
    index = tl.program_id(0)
    head = tl.program_id(1)
    v_channel = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    k_head = head // GROUP_SIZE
    member = head % GROUP_SIZE
    k_channel = tl.arange(0, BLOCK_K)[:, None]
    state_offsets = k_channel * recurrent_state.k_stride + v_channel[None, :] * recurrent_state.v_stride
    state_mask = (k_channel < K_DIM) & (v_channel < V_DIM)[None, :]
    decay_rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    time_step_bias = tl.load(dt_bias + head).to(tl.float32)

    segment = _load_segment(segments, index, max_segments)
    while segment.num_tokens > 0:
        if (segment.num_tokens <= MOST_RECURRED) == (CHUNK == 1):
            read_ptrs = _recurrent_state_ptr(recurrent_state, segment.read_slot, head) + state_offsets
            state = load_float(read_ptrs, state_mask & (segment.read_slot >= 0))
            # A chunk has no registers to spare for what could be hoisted out of its loop.
            for first_time in tl.range(0, segment.num_tokens, CHUNK, disable_licm=CHUNK > 1):
                time = first_time if CHUNK == 1 else (first_time + tl.arange(0, CHUNK))[:, None]
                token = segment.first_token + time
                mask = time < segment.num_tokens
                time_step = load_float(head_ptr(time_steps, token, k_head) + member, mask)
                log_decay = tl.where(mask, -decay_rate * softplus(time_step + time_step_bias), 0.0)
                beta = tl.sigmoid(load_float(head_ptr(betas, token, k_head) + member, mask))
                query = _load_normalized(head_ptr(queries, token, k_head), mask, K_DIM, BLOCK_K)
                key = _load_normalized(head_ptr(keys, token, k_head), mask, K_DIM, BLOCK_K)
                value_ptrs = head_ptr(values, token, k_head) + member * values.member_stride + v_channel
                value = load_float(value_ptrs, mask & (v_channel < V_DIM))
                if CHUNK == 1:
                    state *= tl.exp(log_decay)
                    delta = (value - tl.sum(state * key[:, None], axis=0)) * beta
                    state += key[:, None] * delta[None, :]
                    result = tl.sum(state * query[:, None], axis=0)
                else:
                    result, state = delta_chunk(state, query, key, value, beta, log_decay, PRECISION)
                store_float(head_ptr(out, token, head) + v_channel, result * scale, mask & (v_channel < V_DIM))
            write_ptrs = _recurrent_state_ptr(recurrent_state, segment.write_slot, head) + state_offsets
            tl.store(write_ptrs, state, state_mask & (segment.write_slot >= 0))
        index += tl.num_programs(0)
        segment = _load_segment(segments, index, max_segments)


def delta_rule(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: DeltaGates,
    recurrent_state: Tensor,
    segments: Tensor,
) -> None:
    """`Kernels.delta_rule`."""
    num_tokens, num_v_heads, v_head_dim = out.shape
    k_head_dim = keys.shape[2]
    num_workers = min(num_tokens, cdiv(2 * launch.target.num_sms, num_v_heads))
    # TF32 is finer than bfloat16, but no finer than float16. AMD's matrix cores take float32 as it is.
    takes_tf32 = out.dtype == torch.bfloat16 and launch.target.name.startswith("sm_")
    tile = launch.target.tiles[TileKind.DELTA_CHUNK]
    for chunk in (1, tile.block_m) if num_tokens > _MOST_RECURRED else (1,):
        block_v = 32 if chunk == 1 else tile.block_n
        launch(
            _recur,
            grid=(num_workers, num_v_heads, cdiv(v_head_dim, block_v)),
            tile=None if chunk == 1 else tile,
            out=view(HeadView, out),
            queries=view(HeadView, queries),
            keys=view(HeadView, keys),
            values=view(_GroupedView, values),
            betas=view(HeadView, gates.betas),
            time_steps=view(HeadView, gates.time_steps),
            a_log=gates.a_log,
            dt_bias=gates.dt_bias,
            recurrent_state=_RecurrentStateView(recurrent_state, *recurrent_state.stride()),
            segments=segments,
            max_segments=min(num_tokens, len(segments)),
            scale=k_head_dim**-0.5,
            CHUNK=chunk,
            PRECISION="tf32" if takes_tf32 else "ieee",
            MOST_RECURRED=_MOST_RECURRED,
            GROUP_SIZE=values.shape[2],
            K_DIM=k_head_dim,
            V_DIM=v_head_dim,
            BLOCK_K=next_power_of_2(k_head_dim, MIN_DOT_SIZE),
            BLOCK_V=block_v,
        )
