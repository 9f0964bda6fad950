"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core import machine
from atom_core.parallel.groups import Groups, TokenBounds


class Routed(NamedTuple):
    """Tokens and their choices. An id equal to the number of experts marks padding."""

    x: Tensor
    ids: Tensor
    weights: Tensor


def expert_map(own: range, count: int, device: torch.device) -> Tensor:
    """Each id's place among this rank's experts, or -1. The id that marks padding has a place too."""
    return torch.tensor([expert - own.start if expert in own else -1 for expert in range(count + 1)], device=device)


class Exchange(ABC):
    """One method. A `combine` answers the `dispatch` before it. Every rank of the experts' group calls both."""

    def __init__(self, groups: Groups, experts: int, most_tokens: int = 0) -> None:
        self.groups, self.experts, self.most_tokens = groups, experts, most_tokens

    @abstractmethod
    def dispatch(self, tokens: Routed, most: int) -> Routed:
        """No rank brings more than `most` tokens. Returns those that this rank's experts must see."""

    @abstractmethod
    def combine(self, out: Tensor, results: Tensor) -> None:
        """Add to each dispatched token's row of `out` the results of all ranks for it."""

    def add_experts(
        self, out: Tensor, tokens: Routed, bounds: TokenBounds, compute: Callable[[Tensor, Routed], None]
    ) -> None:
        """TP ranks hold the same tokens, so each sends and completes only its run. The sum over TP is whole."""
        if len(out) > bounds.dp:
            raise RuntimeError(f"{len(out)} tokens exceed the bound of {bounds.dp}, which is from an earlier pass.")
        groups = self.groups
        own = groups.tp.uneven_share(len(out))
        most = -(-bounds.pcp // groups.dp.size // groups.tp.size)
        arrived = self.dispatch(Routed(*(part[own.start : own.stop] for part in tokens)), most)
        results = arrived.x.new_empty(arrived.x.shape)
        compute(results, arrived)
        self.combine(out[own.start : own.stop], results)


def _parcel(like: Routed, rows: int) -> Tensor:
    """Bytes for one message that holds all three parts."""
    width = sum(part.shape[1] * part.itemsize for part in like)
    return torch.empty(rows, -(-width // 4) * 4, dtype=torch.uint8, device=like.x.device)


def _opened(parcel: Tensor, like: Routed) -> Routed:
    choices, x_bytes = like.ids.shape[1], like.x.shape[1] * like.x.itemsize
    words, start = parcel.view(torch.int32), 8 * choices
    x = parcel.view(like.x.dtype)[:, start // like.x.itemsize : (start + x_bytes) // like.x.itemsize]
    return Routed(x, words[:, :choices], words[:, choices : 2 * choices].view(torch.float32))


class AllGather(Exchange):
    """Every rank sees every token. Sizes depend on the bounds alone, so a device can capture it."""

    def dispatch(self, tokens: Routed, most: int) -> Routed:
        sent, received = _parcel(tokens, most), _parcel(tokens, most * self.groups.ep.size)
        padded = _opened(sent, tokens)
        padded.ids.fill_(self.experts)
        for target, part in zip(padded, tokens, strict=True):
            target[: len(part)] = part
        self.groups.ep.all_gather(received, sent)
        return _opened(received, tokens)

    def combine(self, out: Tensor, results: Tensor) -> None:
        own = results.new_empty(len(results) // self.groups.ep.size, results.shape[1])
        self.groups.ep.reduce_scatter(own, results)
        out += own[: len(out)]


class AllToAll(Exchange):
    """A token goes once to each rank that holds any of its experts. The host must read the counts."""

    def dispatch(self, tokens: Routed, most: int) -> Routed:
        groups, ep = self.groups, self.groups.ep
        wanted = torch.zeros(groups.expert_shards, len(tokens.x), dtype=torch.bool, device=tokens.x.device)
        wanted.scatter_(0, (tokens.ids // (self.experts // groups.expert_shards)).T.long(), True)
        wanted = wanted.repeat_interleave(groups.expert_width.size, dim=0)
        counts, self._rows = wanted.sum(1), wanted.nonzero()[:, 1]
        self._sent = counts.tolist()
        self._received = ep.all_to_all(counts, [1] * ep.size, [1] * ep.size).tolist()
        parcel = _parcel(tokens, len(self._rows))
        for target, part in zip(_opened(parcel, tokens), tokens, strict=True):
            target.copy_(part[self._rows])
        return _opened(ep.all_to_all(parcel, self._sent, self._received), tokens)

    def combine(self, out: Tensor, results: Tensor) -> None:
        returned = self.groups.ep.all_to_all(results, self._received, self._sent)
        out.copy_(out.float().index_add_(0, self._rows, returned.float()))


METHODS: dict[str, type[Exchange]] = {"all_gather": AllGather, "all_to_all": AllToAll}


def choose_exchange(
    groups: Groups, device: torch.device, experts: int, chosen: int, most_tokens: int = 0
) -> Exchange | None:
    """None where all the experts' ranks hold the same tokens: their results only need adding up.

    `most_tokens` bounds a rank's tokens in any step, if the host knows such a bound.
    """
    if not groups.exchange and groups.ep.size == groups.tp.size:
        return None
    on_amd = device.type == "cuda" and torch.version.hip and machine.version_of("amd-mori")
    if groups.exchange == "mori" or (
        on_amd and most_tokens and groups.expert_shards == groups.ep.size and not groups.exchange
    ):
        from atom_core.parallel.mori import Mori

        return Mori(groups, experts, most_tokens)
    if groups.exchange:
        return METHODS[groups.exchange](groups, experts)
    # All-to-all pays for a round of counts, which an accelerator could not capture, to skip the ranks not chosen.
    skips_ranks = groups.expert_shards > chosen
    return (AllToAll if skips_ranks and device.type == "cpu" else AllGather)(groups, experts)
