"""MORI's dispatch and combine over gloo, with its padded buffers."""

import enum
import functools
from types import SimpleNamespace

import torch
from torch import distributed

from tests.support.gpu.stand_ins.checks import calls, dense


class EpDispatchCombineOp:
    """Rows past the count hold NaN, and ids that are in range."""

    def __init__(self, config):
        assert config.data_type != torch.float16
        calls["config"] = {**vars(config), "kernel_type": config.kernel_type.name}
        self.config = config
        self.group = distributed.distributed_c10d._resolve_process_group(calls["group"])

    def _everyones(self, value):
        distributed.all_gather_object(values := [None] * self.config.world_size, value, group=self.group)
        return values

    def dispatch(self, input, weights, scales, indices, block_num=-1, rdma_block_num=-1, warp_per_block=-1):
        config = self.config
        x = input
        ids = indices
        calls[block_num, rdma_block_num, warp_per_block] += 1
        for dtype, tensor in ((config.data_type, x), (torch.float32, weights), (torch.int32, ids)):
            dense(dtype, tensor)
        assert (x.shape[1], ids.shape[1], scales, config.scale_dim) == (
            config.hidden_dim,
            config.num_experts_per_token,
            None,
            0,
        )
        assert len(x) <= config.max_num_inp_token_per_rank
        ranks = self._everyones((x, weights, ids))
        parts = [torch.cat(part) for part in zip(*ranks, strict=True)]
        self.sent = ids
        self.first = sum(len(one[0]) for one in ranks[: config.rank])
        self.total = len(parts[0])
        self.rows = (parts[2] // config.num_experts_per_rank == config.rank).any(1).nonzero()[:, 0]
        stale = (0, 0, 0, config.max_num_inp_token_per_rank * config.world_size - len(self.rows))
        fills = (torch.nan, torch.nan, config.rank * config.num_experts_per_rank)
        x, weights, ids = (
            torch.nn.functional.pad(part[self.rows], stale, value=fill) for part, fill in zip(parts, fills, strict=True)
        )
        return x, weights, None, ids, torch.tensor([len(self.rows)], dtype=torch.int32)

    def combine(self, input, weights, indices, block_num=-1, rdma_block_num=-1, warp_per_block=-1):
        y = input
        ids = indices
        assert rdma_block_num == -1
        assert ids.equal(self.sent)
        assert y.isfinite().all(), "stale rows were computed"
        calls["most rows"] = max(calls["most rows"], len(y))
        own = torch.zeros(self.total, y.shape[1]).index_add_(0, self.rows, y[: len(self.rows)].float())
        total = sum(self._everyones(own))[self.first :][: len(ids)].to(y.dtype)
        return torch.nn.functional.pad(
            total, (0, 0, 0, self.config.max_num_inp_token_per_rank - len(ids)), value=torch.nan
        ), None


def install(module):
    module("mori.shmem").shmem_torch_process_group_init = functools.partial(calls.__setitem__, "group")
    kinds = enum.Enum("EpDispatchCombineKernelType", "IntraNode InterNodeV1")
    vars(module("mori.ops")).update(
        EpDispatchCombineConfig=SimpleNamespace,
        EpDispatchCombineOp=EpDispatchCombineOp,
        EpDispatchCombineKernelType=kinds,
    )
