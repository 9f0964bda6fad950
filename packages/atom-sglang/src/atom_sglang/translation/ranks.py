"""SGLang's layout and process groups, in the core's terms. Its TP size counts the ranks of all DP groups."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from atom_core import machine
from atom_core.errors import UnsupportedError
from atom_core.parallel.groups import Group, Groups
from atom_sglang import compat


def planned(args: Any) -> Groups:
    """The first rank's place in the layout, before any process group exists."""
    dp = compat.attention_dp_size(args)
    if args.tp_size % dp:
        raise UnsupportedError(
            f"ATOM cannot divide {args.tp_size} ranks into {dp} DP groups. "
            "--tp-size counts all ranks, so give a multiple of the DP size."
        )
    return Groups.planned(tp=args.tp_size // dp, dp=dp, expert_shards=args.ep_size)


def claim_share() -> None:
    """Take this rank's share of the cores and memory, among all ranks on the machine."""
    parallel = get_parallel()
    here = parallel.tp_size // parallel.nnodes
    machine.claim_share(parallel.tp_rank % here, here)


def running(on_gpu: bool) -> Groups:
    """This scheduler's process groups."""
    parallel = get_parallel()
    coordinator = parallel.attn_tp_group
    tp = Group.of(coordinator)
    return Groups(
        tp=tp.with_host_sum(coordinator, coordinator.ca_comm) if on_gpu else tp,
        # SGLang has no group along this axis, and none is needed: each batch brings the token counts.
        dp=Group(parallel.attn_dp_rank, parallel.attn_dp_size),
        ep=Group.of(parallel.tp_group),
        expert_shards=parallel.ep_size,
    )
