"""Omni's real workers on gloo ranks, in each parallel layout."""

import torch
from torch import distributed

from benchmarks.omni_worker import worker
from benchmarks.ranks import on_ranks

LAYOUTS = {
    "one rank": {},
    "TP 2 without EP": {"tensor_parallel_size": 2, "enable_expert_parallel": False},
    "TP 2": {"tensor_parallel_size": 2},
    "SP 2": {"ulysses_degree": 2},
    "CFG 2": {"cfg_parallel_size": 2},
    "DP 2": {"data_parallel_size": 2},
    "SP 2 x CFG 2": {"ulysses_degree": 2, "cfg_parallel_size": 2},
}


def on_layout(layout, work, transformer):
    """`work` gets the rank's worker, and a number that differs between ranks with different tokens."""
    import vllm_omni.diffusion.models.hidream_image.hidream_image_transformer
    import vllm_omni.diffusion.models.hunyuan_image3.hunyuan_image3_transformer
    import vllm_omni.diffusion.worker.diffusion_worker  # noqa: F401
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    parallel = DiffusionParallelConfig(**{"enable_expert_parallel": bool(layout)} | layout)

    def main():
        rank = distributed.get_rank()
        with worker(rank, transformer=transformer, parallel_config=parallel, dtype=torch.float32) as started:
            result = work(started, rank // parallel.tensor_parallel_size)
            started.shutdown = lambda: None  # the process ends, and the harness still needs the world
            return result

    return on_ranks(parallel.world_size, main)
