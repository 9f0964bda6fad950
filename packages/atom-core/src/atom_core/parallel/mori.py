"""AMD's MORI, as a method of the MoE exchange."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from atom_core.parallel.exchange import Exchange, Routed
from atom_core.parallel.groups import Group

_GROUP_NAME = "mori"
_RANKS_PER_NODE = 8
_MOST_IN_DECODE = 256
# Blocks, and warps in each.
_PREFILL, _DECODE = (128, 16), (64, 4)


@functools.cache
def _joined(ep: Group) -> Any:
    mori = importlib.import_module("mori")
    assert ep.host_handle
    importlib.import_module("torch.distributed.distributed_c10d")._register_process_group(_GROUP_NAME, ep.host_handle)
    mori.shmem.shmem_torch_process_group_init(_GROUP_NAME)
    return mori


@functools.cache
def _operator(ep: Group, dtype: torch.dtype, width: int, most: int, experts: int, chosen: int) -> Any:
    """Its buffers are large, so all layers share one."""
    ops, one_node = _joined(ep).ops, ep.size <= _RANKS_PER_NODE
    kinds = ops.EpDispatchCombineKernelType
    config = ops.EpDispatchCombineConfig(
        rank=ep.rank,
        world_size=ep.size,
        data_type=dtype,
        hidden_dim=width,
        scale_dim=0,
        scale_type_size=0,
        max_token_type_size=dtype.itemsize,
        max_num_inp_token_per_rank=most,
        num_experts_per_rank=experts // ep.size,
        num_experts_per_token=chosen,
        block_num=_PREFILL[0],
        warp_num_per_block=_PREFILL[1],
        kernel_type=kinds.IntraNode if one_node else kinds.InterNodeV1,
        rdma_block_num=0 if one_node else _DECODE[0] // 2,
        gpu_per_node=min(_RANKS_PER_NODE, ep.size),
    )
    return ops.EpDispatchCombineOp(config)


class Mori(Exchange):
    """A token goes once to each rank that holds any of its experts, and the counts stay on the device."""

    def dispatch(self, tokens: Routed, most: int) -> Routed:
        ep, (x, self._ids, weights) = self.groups.ep, (part.contiguous() for part in tokens)
        self._operator = _operator(ep, x.dtype, x.shape[1], self.most_tokens, self.experts, self._ids.shape[1])
        blocks, warps = _DECODE if most <= _MOST_IN_DECODE else _PREFILL
        if x.is_cuda:  # more blocks than compute units would wait for each other forever
            blocks = min(blocks, torch.cuda.get_device_properties(x.device).multi_processor_count)
        self._launch = blocks, warps
        x, weights, _, ids, count = self._operator.dispatch(x, weights, None, self._ids, *self._launch)
        # MORI pads to its whole capacity. No more rows than this can have arrived, and those past `count` are stale.
        rows = most * ep.size
        stale = torch.arange(rows, device=x.device)[:, None] >= count
        return Routed(x[:rows], ids[:rows].masked_fill(stale, self.experts), weights[:rows])

    def combine(self, out: Tensor, results: Tensor) -> None:
        out += self._operator.combine(results, None, self._ids, *self._launch)[0][: len(out)]
