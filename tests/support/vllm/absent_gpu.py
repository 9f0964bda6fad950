"""vLLM's own start-up for a GPU, with only the device replaced. Import this first, with Triton's interpreter on."""

import contextlib
import gc
import weakref

import torch
import triton

from atom_vllm import gpu
from atom_vllm.platform import AtomCpuPlatform
from tests.support.gpu import graphs


def _take_over(platform, vllm_config):
    from atom_vllm import patches

    patches.apply_to_config()
    vllm_config.scheduler_config.async_scheduling = False
    gpu.take_over(vllm_config)


def _clear_new_pages():
    """With vLLM's own kernel, which it leaves a plain function where it finds no GPU."""
    from vllm.v1.worker import utils

    from atom_vllm.worker import AtomRunner

    del AtomRunner._init_kv_zero_meta
    utils.tl = triton.language
    kernel = utils._zero_kv_blocks_kernel
    kernel.__annotations__ = dict.fromkeys(kernel.__annotations__, triton.language.constexpr)
    utils._zero_kv_blocks_kernel = triton.jit(kernel)


def __getattr__(name):
    """The worker's class, which may be made only once vLLM has its platform."""
    if name != "Worker":
        raise AttributeError(name)
    from atom_vllm.worker import AtomWorker  # noqa: I001
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
    from vllm.v1.worker.workspace import init_workspace_manager

    _clear_new_pages()
    torch.cuda.CUDAGraph = graphs.Graph
    torch.cuda.graph = graphs.capturing
    AtomCpuPlatform.graph_pool_handle = staticmethod(lambda: (0, 0))
    GroupCoordinator.graph_capture = lambda group, context=None: contextlib.nullcontext(context)

    class Worker(AtomWorker):
        def determine_available_memory(self):
            """The steps of vLLM's own, without its readings of a device's memory."""
            runner = self.model_runner
            core = runner.get_model().core
            assert not core.has_caches_bound
            bound = []
            bind_cache = core.bind_cache

            def watch(name, *tensors):
                bound.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
                bind_cache(name, *tensors)

            core.bind_cache = watch
            runner.profile_run()
            assert bound, "the profile has not run the model"
            runner.profile_cudagraph_memory()
            gc.collect()
            assert not any(storage() for storage in bound), "a cache that was only for profiling is still there"
            return self.cache_config.kv_cache_memory_bytes

        def compile_or_warm_up_model(self):
            init_workspace_manager(self.device)
            self.model_runner._dummy_run(4, is_profile=True)  # as FlashInfer's autotuning does, if a user forces it
            return StockWorker.compile_or_warm_up_model(self)

    globals()[name] = Worker
    return Worker


AtomCpuPlatform.support_static_graph_mode = staticmethod(lambda: True)
AtomCpuPlatform.apply_config_platform_defaults = classmethod(_take_over)
