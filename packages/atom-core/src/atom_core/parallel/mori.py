"""AMD's MORI, as a method of the MoE exchange."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atom_core.parallel.exchange import Exchange, Routed
from atom_core.parallel.groups import Group

_GROUP_NAME = "mori"
_RANKS_PER_NODE = 8
_MAX_DECODE_TOKENS = 256


class _Launch(NamedTuple):
    num_blocks: int
    warps_per_block: int


_PREFILL = _Launch(num_blocks=128, warps_per_block=16)
_DECODE = _Launch(num_blocks=64, warps_per_block=4)


@functools.cache
def _joined(ep: Group) -> Any:
    mori = importlib.import_module("mori")
    assert ep.host_handle
    importlib.import_module("torch.distributed.distributed_c10d")._register_process_group(_GROUP_NAME, ep.host_handle)
    mori.shmem.shmem_torch_process_group_init(_GROUP_NAME)
    return mori


@functools.cache
def _operator(ep: Group, dtype: torch.dtype, hidden_size: int, capacity: int, num_experts: int, top_k: int) -> Any:
    """Its buffers are large, so all layers share one."""
    ops = _joined(ep).ops
    one_node = ep.size <= _RANKS_PER_NODE
    kinds = ops.EpDispatchCombineKernelType
    config = ops.EpDispatchCombineConfig(
        rank=ep.rank,
        world_size=ep.size,
        data_type=dtype,
        hidden_dim=hidden_size,
        scale_dim=0,
        scale_type_size=0,
        max_token_type_size=dtype.itemsize,
        max_num_inp_token_per_rank=capacity,
        num_experts_per_rank=num_experts // ep.size,
        num_experts_per_token=top_k,
        block_num=_PREFILL.num_blocks,
        warp_num_per_block=_PREFILL.warps_per_block,
        kernel_type=kinds.IntraNode if one_node else kinds.InterNodeV1,
        rdma_block_num=0 if one_node else _DECODE.num_blocks // 2,
        gpu_per_node=min(_RANKS_PER_NODE, ep.size),
    )
    return ops.EpDispatchCombineOp(config)


class Mori(Exchange):
    """A token goes once to each rank that holds any of its experts, and the counts stay on the device."""

    def dispatch(self, tokens: Routed, max_tokens: int) -> Routed:
        ep = self.groups.ep
        x, topk_ids, topk_weights = (part.contiguous() for part in tokens)
        self._topk_ids = topk_ids
        self._operator = _operator(ep, x.dtype, x.shape[1], self.capacity, self.num_experts, topk_ids.shape[1])
        self._launch = _DECODE if max_tokens <= _MAX_DECODE_TOKENS else _PREFILL
        if x.is_cuda:  # more blocks than compute units would wait for each other forever
            compute_units = torch.cuda.get_device_properties(x.device).multi_processor_count
            self._launch = self._launch._replace(num_blocks=min(self._launch.num_blocks, compute_units))
        x, topk_weights, _, topk_ids, count = self._operator.dispatch(x, topk_weights, None, topk_ids, *self._launch)
        # MORI pads to its whole capacity. No more rows than this can have arrived, and those past `count` are stale.
        num_rows = max_tokens * ep.size
        is_stale = torch.arange(num_rows, device=x.device)[:, None] >= count
        topk_ids = topk_ids[:num_rows].masked_fill(is_stale, self.num_experts)
        return Routed(x[:num_rows], topk_ids, topk_weights[:num_rows])

    def combine(self, out: Tensor, results: Tensor) -> None:
        combined, *_ = self._operator.combine(results, None, self._topk_ids, *self._launch)
        out += combined[: len(out)]
