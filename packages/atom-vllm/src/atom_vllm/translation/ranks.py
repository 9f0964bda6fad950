"""vLLM's layout and process groups, in the core's terms."""

from typing import Any

from vllm.distributed import parallel_state
from vllm.distributed.utils import get_pp_indices

from atom_core import machine
from atom_core.parallel.groups import Group, Groups
from atom_core.settings import Settings
from atom_vllm.translation import host_kernels

_ENGINES_HERE = "atom_engines_here"


def planned(vllm_config: Any) -> Groups:
    """The first rank's place in the layout, before any process group exists. Raises if the stages do not fit."""
    parallel = vllm_config.parallel_config
    # For a dense model vLLM later makes each DP engine believe that it is the only one.
    vllm_config.additional_config.setdefault(_ENGINES_HERE, max(1, parallel.data_parallel_size_local))
    tp = parallel.tensor_parallel_size
    dp = parallel.data_parallel_size
    pcp = parallel.prefill_context_parallel_size
    stages = _stage_layers(vllm_config)
    Groups(pp=Group(0, len(stages)), stage_layers=stages).local_layers(sum(stages))
    return Groups.planned(tp=tp, dp=dp, pcp=pcp, expert_shards=tp * dp * pcp if parallel.enable_expert_parallel else 1)


def running(vllm_config: Any) -> Groups:
    """This worker's process groups."""
    coordinator = parallel_state.get_tp_group()
    tp = Group.of(coordinator)
    if Settings.from_environment().gpu:
        tp = tp.with_host_sum(coordinator, getattr(coordinator.device_communicator, "ca_comm", None))
        tp = host_kernels.with_fused_norm(tp)
    pp = Group.of(parallel_state.get_pp_group())
    dp = Group.of(parallel_state.get_dp_group())
    pcp = Group.of(parallel_state.get_pcp_group())
    if vllm_config.model_config.is_moe:
        ep = Group.of(parallel_state.get_ep_group())
    else:
        ep = tp if dp.size * pcp.size == 1 else Group(0, dp.size * pcp.size * tp.size)
    shards = ep.size if vllm_config.parallel_config.enable_expert_parallel else 1
    stage_layers = _stage_layers(vllm_config) if pp.size > 1 else None
    return Groups(tp=tp, pp=pp, dp=dp, pcp=pcp, ep=ep, expert_shards=shards, stage_layers=stage_layers)


def claim_share(parallel: Any, additional_config: dict[str, Any], rank: int) -> None:
    """Take this rank's share of the cores and memory, among all ranks on the machine."""
    per_engine = parallel.local_world_size
    engines = additional_config[_ENGINES_HERE]
    engine = (parallel.data_parallel_rank_local or 0) % engines
    machine.claim_share(engine * per_engine + rank % per_engine, engines * per_engine)


def count_here(vllm_config: Any) -> int:
    """How many ranks share this machine, once `planned` has seen the config."""
    return int(vllm_config.additional_config[_ENGINES_HERE] * vllm_config.parallel_config.local_world_size)


def _stage_layers(vllm_config: Any) -> list[int]:
    layers = vllm_config.model_config.get_total_num_hidden_layers()
    stages = vllm_config.parallel_config.pipeline_parallel_size
    return [len(range(*get_pp_indices(layers, stage, stages))) for stage in range(stages)]
