"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.parallel.groups import Groups, TokenBounds

_WORD_BYTES = 4


class Routed(NamedTuple):
    """Tokens [tokens, hidden_size] and their choices [tokens, top_k]. An id of `num_experts` marks padding."""

    x: Tensor
    ids: Tensor
    weights: Tensor


def expert_map(local_experts: range, num_experts: int, device: torch.device, padded: bool = True) -> Tensor:
    """Each id's index among this rank's experts, or -1. If `padded`, the id that marks padding has an entry too."""
    ids = range(num_experts + padded)
    indices = [expert - local_experts.start if expert in local_experts else -1 for expert in ids]
    return torch.tensor(indices, device=device)


class Exchange(ABC):
    """One method. A `combine` answers the `dispatch` before it. Every rank of the experts' group calls both."""

    def __init__(self, groups: Groups, num_experts: int, capacity: int = 0) -> None:
        self.groups = groups
        self.num_experts = num_experts
        self.capacity = capacity
        """The most tokens that a rank brings in any step, for a method that allocates up front."""

    @abstractmethod
    def dispatch(self, tokens: Routed, max_tokens: int) -> Routed:
        """No rank brings more than `max_tokens` this time. Returns those that this rank's experts must see."""

    @abstractmethod
    def combine(self, out: Tensor, results: Tensor) -> None:
        """Adds to each dispatched token's row of `out` the results of all ranks for it."""

    def add_experts(
        self, out: Tensor, tokens: Routed, bounds: TokenBounds, compute: Callable[[Tensor, Routed], None]
    ) -> None:
        """TP ranks hold the same tokens, so each sends and completes only its share. The sum over TP is whole."""
        if len(out) > bounds.dp:
            raise RuntimeError(f"{len(out)} tokens exceed the bound of {bounds.dp}, which is from an earlier pass.")
        groups = self.groups
        share = groups.tp.uneven_share(len(out))
        local = slice(share.start, share.stop)
        max_tokens = -(-bounds.pcp // groups.dp.size // groups.tp.size)
        arrived = self.dispatch(Routed(*(part[local] for part in tokens)), max_tokens)
        results = arrived.x.new_empty(arrived.x.shape)
        compute(results, arrived)
        self.combine(out[local], results)


def _new_message(like: Routed, num_tokens: int) -> Tensor:
    """Bytes for one collective. A token's row holds its ids, then its weights, then its activations."""
    row_bytes = sum(part.shape[1] * part.itemsize for part in like)
    padded_bytes = -(-row_bytes // _WORD_BYTES) * _WORD_BYTES
    return torch.empty(num_tokens, padded_bytes, dtype=torch.uint8, device=like.x.device)


def _views_of(message: Tensor, like: Routed) -> Routed:
    top_k = like.ids.shape[1]
    words = message.view(torch.int32)
    x_start = 2 * top_k * _WORD_BYTES // like.x.itemsize
    return Routed(
        x=message.view(like.x.dtype)[:, x_start : x_start + like.x.shape[1]],
        ids=words[:, :top_k],
        weights=words[:, top_k : 2 * top_k].view(torch.float32),
    )


class AllGather(Exchange):
    """Every rank sees every token. Sizes depend on the bounds alone, so a device can capture it."""

    def dispatch(self, tokens: Routed, max_tokens: int) -> Routed:
        sent = _new_message(tokens, max_tokens)
        padded = _views_of(sent, tokens)
        padded.ids.fill_(self.num_experts)
        for target, part in zip(padded, tokens, strict=True):
            target[: len(part)] = part
        received = _new_message(tokens, max_tokens * self.groups.ep.size)
        self.groups.ep.all_gather(received, sent)
        return _views_of(received, tokens)

    def combine(self, out: Tensor, results: Tensor) -> None:
        local_results = results.new_empty(len(results) // self.groups.ep.size, results.shape[1])
        self.groups.ep.reduce_scatter(local_results, results)
        out += local_results[: len(out)]


class AllToAll(Exchange):
    """A token goes once to each rank that holds any of its experts. The host must read the counts."""

    def dispatch(self, tokens: Routed, max_tokens: int) -> Routed:
        groups = self.groups
        shard_ids = tokens.ids // (self.num_experts // groups.expert_shards)
        goes_to_shard = torch.zeros(groups.expert_shards, len(tokens.x), dtype=torch.bool, device=tokens.x.device)
        goes_to_shard.scatter_(0, shard_ids.T.long(), True)
        goes_to_rank = goes_to_shard.repeat_interleave(groups.expert_tp.size, dim=0)
        self._sent_tokens = goes_to_rank.nonzero()[:, 1]

        send_counts = goes_to_rank.sum(1)
        one_each = [1] * groups.ep.size
        self._send_counts = send_counts.tolist()
        self._receive_counts = groups.ep.all_to_all(send_counts, one_each, one_each).tolist()

        sent = _new_message(tokens, len(self._sent_tokens))
        for target, part in zip(_views_of(sent, tokens), tokens, strict=True):
            target.copy_(part[self._sent_tokens])
        return _views_of(groups.ep.all_to_all(sent, self._send_counts, self._receive_counts), tokens)

    def combine(self, out: Tensor, results: Tensor) -> None:
        returned = self.groups.ep.all_to_all(results, self._receive_counts, self._send_counts)
        out.copy_(out.float().index_add_(0, self._sent_tokens, returned.float()))
