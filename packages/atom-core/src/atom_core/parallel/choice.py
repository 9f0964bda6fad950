"""Chooses how tokens reach their experts."""

import torch

from atom_core import machine
from atom_core.parallel.exchange import AllGather, AllToAll, Exchange
from atom_core.parallel.groups import Groups
from atom_core.parallel.mori import Mori

_MORI_DISTRIBUTIONS = ("amd-mori", "amd-mori-nightly")
METHODS: dict[str, type[Exchange]] = {"all_gather": AllGather, "all_to_all": AllToAll}
"""Those that need nothing but torch."""


def choose_exchange(
    groups: Groups,
    device: torch.device,
    num_experts: int,
    top_k: int,
    max_tokens: int = 0,
    dtype: torch.dtype | None = None,
) -> Exchange | None:
    """None where all the experts' ranks hold the same tokens: their results only need adding up.

    `max_tokens` bounds a rank's tokens in any step, if the host knows such a bound, and `dtype` is theirs.
    """
    if groups.exchange == "mori":
        return Mori(groups, num_experts, max_tokens)
    if groups.exchange:
        return METHODS[groups.exchange](groups, num_experts)
    if groups.ep.size == groups.tp.size:
        return None
    has_mori = device.type == "cuda" and torch.version.hip and any(map(machine.version_of, _MORI_DISTRIBUTIONS))
    # It has no kernels for float16, and its start waits for every rank of the world, whatever their stage.
    suits_mori = max_tokens and dtype == torch.bfloat16 and groups.pp.size == 1
    if has_mori and suits_mori and groups.expert_shards == groups.ep.size:
        return Mori(groups, num_experts, max_tokens)
    # All-to-all pays for a round of counts, which an accelerator could not capture, to skip the ranks not chosen.
    if groups.expert_shards > top_k and device.type == "cpu":
        return AllToAll(groups, num_experts)
    return AllGather(groups, num_experts)
