"""A host's process groups, in the core's terms. Nothing here knows whether they are gloo's, NCCL's or RCCL's."""

import contextlib
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, distributed

from atom_core.errors import UnsupportedError
from atom_core.parallel.fused_norm import CheckedSumAndNorm, SumAndNorm
from atom_core.runtime.channel import Channel

# The usual group of quantized weights. Rows can be cut at any multiple of half of it.
_CHANNEL_BLOCK = 32


class Traffic:
    """What one rank has sent, by the least that each collective needs, and how long it was inside them."""

    def __init__(self) -> None:
        self.counters = array("d", [0, 0])  # so that the kernels can add to them

    @property
    def bytes(self) -> float:
        return self.counters[0]

    @property
    def seconds(self) -> float:
        return self.counters[1]

    def add(self, size: float, seconds: float) -> None:
        self.counters[0] += size
        self.counters[1] += seconds


@dataclass(frozen=True, eq=False)
class Group:
    """Without a handle it can still plan a model, as a host's front process does."""

    rank: int = 0
    size: int = 1
    handle: distributed.ProcessGroup | None = None
    host_handle: distributed.ProcessGroup | None = None
    """The same ranks on gloo, if `handle` takes no CPU tensors."""
    traffic: Traffic = field(default_factory=Traffic)
    faster_sum: Callable[[Tensor], Tensor | None] | None = None
    """An all-reduce that returns its result, or None for a tensor that it declines. All ranks decline alike."""
    host_sum: Callable[[Tensor], Tensor] | None = None
    """The host's own all-reduce, for what `faster_sum` leaves."""
    sum_and_norm: SumAndNorm | None = None
    has_peer_access: bool = False
    """Whether the host has found that these GPUs can read each other's memory, and the user allows it."""
    channel: Channel | None = None
    """For the kernels' own collectives, if all ranks share memory."""

    @classmethod
    def of(cls, coordinator: Any) -> "Group":
        """From the class that vLLM, SGLang and vllm-omni each wrap a group in."""
        return cls(coordinator.rank_in_group, coordinator.world_size, coordinator.device_group, coordinator.cpu_group)

    def with_host_sum(self, coordinator: Any, custom_all_reduce: Any) -> "Group":
        """On a GPU. `custom_all_reduce` is the coordinator's communicator for that, or None."""
        has_peer_access = custom_all_reduce is not None and not custom_all_reduce.disabled
        return replace(self, host_sum=coordinator.all_reduce, has_peer_access=has_peer_access)

    def with_fused_norm(self, fused: SumAndNorm) -> "Group":
        """On a GPU, once the group has its all-reduce."""
        return replace(self, sum_and_norm=CheckedSumAndNorm(fused, self.all_reduce, self.rank))

    def share(self, count: int, things: str) -> range:
        """This rank's equal part of `count` things."""
        if count % self.size:
            raise UnsupportedError(
                f"ATOM cannot split this model: its {count} {things} do not divide among {self.size} ranks. "
                "Use a number that divides them. `atom inspect` lists the TP sizes."
            )
        return self.uneven_share(count)

    def channel_share(self, count: int, things: str) -> range:
        """As `share`, but where equal parts are no multiple of 16, each rank takes whole groups of 32."""
        blocks, leftover = divmod(count, _CHANNEL_BLOCK)
        if leftover or blocks < self.size or count % (self.size * _CHANNEL_BLOCK // 2) == 0:
            return self.share(count, things)
        each, extra = divmod(blocks, self.size)
        first = self.rank * each + min(self.rank, extra)
        local_blocks = each + (self.rank < extra)
        return range(first * _CHANNEL_BLOCK, (first + local_blocks) * _CHANNEL_BLOCK)

    def uneven_share(self, count: int) -> range:
        """Equal ranges, but for the last ones, which may be short or empty."""
        each = -(-count // self.size)
        return range(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def all_reduce(self, x: Tensor) -> None:
        if self.size > 1 and x.numel():
            with self.sending(2 * x.nbytes * (self.size - 1) / self.size):
                total = self.faster_sum(x) if self.faster_sum else None
                if total is None and self.host_sum:
                    total = self.host_sum(x)
                if total is None:
                    distributed.all_reduce(x, group=self.handle)
                elif total is not x:
                    x.copy_(total)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        if x.numel():
            with self.sending(x.nbytes * (self.size - 1)):
                distributed.all_gather_single(out, x.contiguous(), group=self.handle)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        if x.numel():
            with self.sending(out.nbytes * (self.size - 1)):
                distributed.reduce_scatter_single(out, x, group=self.handle)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` count rows for each rank."""
        out = x.new_empty(sum(received), *x.shape[1:])
        with self.sending(x.nbytes * (len(x) - sent[self.rank]) / max(len(x), 1)):
            distributed.all_to_all_single(out, x, received, sent, group=self.handle)
        return out

    def broadcast(self, tensor: Tensor) -> None:
        """In place, the first rank's copy of a tensor on the CPU."""
        if self.size > 1:
            with self.sending(tensor.nbytes):
                distributed.broadcast(tensor, group=self.host_handle or self.handle, group_src=0)

    def largest(self, count: int) -> int:
        if self.size == 1:
            return count
        value = torch.tensor([count])
        with self.sending(value.nbytes):
            distributed.all_reduce(value, distributed.ReduceOp.MAX, self.host_handle or self.handle)
        return int(value)

    @contextlib.contextmanager
    def sending(self, size: float) -> Iterator[None]:
        if self.handle is None:
            raise RuntimeError("This group only plans a layout. It has no ranks to talk to.")
        start = time.perf_counter()
        yield
        self.traffic.add(size, time.perf_counter() - start)


@dataclass(frozen=True)
class TokenBounds:
    """The sizes that all ranks agree on for one forward pass."""

    dp: int
    """The most tokens on any rank of the DP group."""
    pcp: int
    """The most on any rank of the PCP group, once each has gathered its DP group's, padded to `dp`."""


@dataclass(frozen=True)
class Groups:
    """A rank's place along each axis of parallelism."""

    tp: Group = field(default_factory=Group)
    """Ranks that hold the same tokens, and divide heads, dense layers and the vocabulary."""
    pp: Group = field(default_factory=Group)
    dp: Group = field(default_factory=Group)
    pcp: Group = field(default_factory=Group)
    ep: Group = field(default_factory=Group)
    """The ranks that hold one copy of the experts: all of DP x PCP x TP."""
    expert_shards: int = 1
    """How many ways `ep` divides the list of experts. The ranks of one shard divide each expert's width."""
    stage_layers: Sequence[int] | None = None
    """How many layers each pipeline stage has, if the host says so."""
    exchange: str | None = None
    """Forces a method of the MoE exchange."""

    def __post_init__(self) -> None:
        if self.ep.size != self.dp.size * self.pcp.size * self.tp.size or self.ep.size % self.expert_shards:
            raise UnsupportedError(
                f"ATOM cannot use this layout: {self.ep.size} ranks with {self.expert_shards} shards of experts "
                f"do not make up DP {self.dp.size} x PCP {self.pcp.size} x TP {self.tp.size}. "
                "Use an EP size that divides the ranks."
            )

    @classmethod
    def planned(cls, *, tp: int = 1, dp: int = 1, pcp: int = 1, expert_shards: int = 1) -> "Groups":
        """The first rank of a layout, to check that a model divides. All its layers are on one stage."""
        return cls(
            tp=Group(0, tp), dp=Group(0, dp), pcp=Group(0, pcp), ep=Group(0, tp * dp * pcp), expert_shards=expert_shards
        )

    @property
    def expert_ep(self) -> Group:
        """This rank among those that divide the list of experts."""
        return Group(self.ep.rank // self.expert_tp.size, self.expert_shards)

    @property
    def expert_tp(self) -> Group:
        """This rank among those that divide each expert's channels."""
        ways = self.ep.size // self.expert_shards
        return Group(self.ep.rank % ways, ways)

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank == self.pp.size - 1

    def local_layers(self, count: int) -> range:
        """This pipeline stage's, of `count` layers."""
        stages = self.stage_layers or [(count + stage) // self.pp.size for stage in range(self.pp.size)]
        if min(stages) < 1 or sum(stages) != count:
            raise UnsupportedError(
                f"ATOM cannot split this model: its {count} layers do not divide into stages of {list(stages)}. "
                "Give each stage at least one layer."
            )
        first = sum(stages[: self.pp.rank])
        return range(first, first + stages[self.pp.rank])

    def token_bounds(self, tokens: int, across_dp: Sequence[int] | None = None) -> TokenBounds:
        """Every rank must call this, even with no tokens. A host that knows the counts saves a collective."""
        dp = max(tokens, *across_dp) if across_dp else self.dp.largest(tokens)
        return TokenBounds(dp, self.pcp.largest(dp * self.dp.size))
