"""SGLang's layout and process groups, in the core's terms. Its TP size counts the ranks of all DP groups."""

from typing import Any

from sglang.srt.runtime_context import get_parallel

from atom_core import machine
from atom_core.errors import UnsupportedError
from atom_core.parallel.groups import Group, Groups


def planned(args: Any) -> Groups:
    dp = max(args.attn_dp_size, args.dp_size if args.enable_dp_attention else 1)
    if args.tp_size % dp:
        raise UnsupportedError(f"--tp-size {args.tp_size} counts all ranks, so the DP size {dp} must divide it.")
    return Groups.planned(tp=args.tp_size // dp, dp=dp, expert_shards=args.ep_size)


def claim_share() -> None:
    parallel = get_parallel()
    here = parallel.tp_size // parallel.nnodes
    machine.claim_share(parallel.tp_rank % here, here)


def running() -> Groups:
    parallel = get_parallel()
    return Groups(
        tp=Group.of(parallel.attn_tp_group),
        # SGLang has no group along this axis, and none is needed: each batch brings the token counts.
        dp=Group(parallel.attn_dp_rank, parallel.attn_dp_size),
        ep=Group.of(parallel.tp_group),
        expert_shards=parallel.ep_size,
    )
