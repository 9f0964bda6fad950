"""AMD's MORI, as a method of the MoE exchange."""

import functools
import importlib
import itertools
import math
import os
import socket
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from atom_core.errors import UnsupportedError
from atom_core.parallel.exchange import Exchange, Routed
from atom_core.parallel.groups import Group
from atom_core.runtime.budget import GIB

_GROUP_NAME = "mori"
_HEAP_VARIABLE = "MORI_SHMEM_HEAP_SIZE"
_DEFAULT_HEAP_GIB = 4
_MAX_DECODE_TOKENS = 256


class _Launch(NamedTuple):
    """By MORI's names."""

    block_num: int
    warp_per_block: int


_PREFILL = _Launch(block_num=128, warp_per_block=16)
_DECODE = _Launch(block_num=64, warp_per_block=4)


@functools.cache
def _joined(ep: Group) -> Any:
    mori = importlib.import_module("mori")
    assert ep.host_handle
    importlib.import_module("torch.distributed.distributed_c10d")._register_process_group(_GROUP_NAME, ep.host_handle)
    mori.shmem.shmem_torch_process_group_init(_GROUP_NAME)
    return mori


def _ranks_per_node(ep: Group) -> int:
    """MORI numbers ranks node by node, and takes all nodes to be alike."""
    nodes = [""] * ep.size
    distributed.all_gather_object(nodes, socket.gethostname(), group=ep.host_handle)
    runs = [len(list(ranks)) for _, ranks in itertools.groupby(nodes)]
    if len(set(runs)) > 1 or len(runs) > len(set(nodes)):
        raise UnsupportedError(
            f"ATOM needs as many consecutive ranks on each node for MORI, and has {nodes}. Place the ranks so."
        )
    return runs[0]


def heap_gib(num_ranks: int, num_nodes: int, capacity: int, token_bytes: int) -> int:
    """Each rank holds two copies of every rank's tokens, three of one rank's for each node, and two more of its own."""
    num_tokens = (2 * num_ranks + 3 * num_nodes + 2) * capacity
    return max(_DEFAULT_HEAP_GIB, math.ceil(num_tokens * token_bytes / GIB) + 1)  # and its tables


@functools.cache
def _operator(ep: Group, dtype: torch.dtype, hidden_size: int, capacity: int, num_experts: int, top_k: int) -> Any:
    """Its buffers are large, so all layers share one."""
    ranks_per_node = _ranks_per_node(ep)
    heap = heap_gib(ep.size, ep.size // ranks_per_node, capacity, hidden_size * dtype.itemsize)
    os.environ.setdefault(_HEAP_VARIABLE, f"{heap}G")  # which it reads as it joins
    ops = _joined(ep).ops
    one_node = ranks_per_node == ep.size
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
        block_num=_PREFILL.block_num,
        warp_num_per_block=_PREFILL.warp_per_block,
        kernel_type=kinds.IntraNode if one_node else kinds.InterNodeV1,
        rdma_block_num=0 if one_node else _DECODE.block_num // 2,
        gpu_per_node=ranks_per_node,
    )
    return ops.EpDispatchCombineOp(config)


class Mori(Exchange):
    """A token goes once to each rank that holds any of its experts, and the counts stay on the device."""

    def dispatch(self, tokens: Routed, max_tokens: int) -> Routed:
        ep = self.groups.ep
        x, topk_ids, topk_weights = (part.contiguous() for part in tokens)
        self._topk_ids = topk_ids
        capacity = -(-self.capacity // self.groups.tp.size)  # TP ranks each send a share
        self._operator = _operator(ep, x.dtype, x.shape[1], capacity, self.num_experts, topk_ids.shape[1])
        self._launch = _DECODE if max_tokens <= _MAX_DECODE_TOKENS else _PREFILL
        if x.is_cuda:  # more blocks than compute units would wait for each other forever
            compute_units = torch.cuda.get_device_properties(x.device).multi_processor_count
            self._launch = self._launch._replace(block_num=min(self._launch.block_num, compute_units))
        x, topk_weights, _, topk_ids, count = self._operator.dispatch(
            x, topk_weights, None, topk_ids, **self._launch._asdict()
        )
        # MORI pads to its whole capacity. No more rows than this can have arrived, and those past `count` are stale.
        num_rows = max_tokens * ep.size
        is_stale = torch.arange(num_rows, device=x.device)[:, None] >= count
        topk_ids = topk_ids[:num_rows].masked_fill(is_stale, self.num_experts)
        return Routed(x[:num_rows], topk_ids, topk_weights[:num_rows])

    def combine(self, out: Tensor, results: Tensor) -> None:
        combined, *_ = self._operator.combine(results, None, self._topk_ids, **self._launch._asdict())
        out += combined[: len(out)]
