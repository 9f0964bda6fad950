"""vLLM's own worker and model runner for a GPU, with only the device replaced.

Import this first, with Triton's interpreter on: it runs vLLM's kernels as well as ATOM's.
"""

import contextlib
import functools
import gc
import importlib
import os
import weakref
from unittest import mock

import torch
import vllm.platforms

from atom_vllm import plugin
from atom_vllm.platform import AtomCpuPlatform
from tests.support.gpu import graphs


class AbsentGpu(AtomCpuPlatform):
    """A CPU's memory and collectives. Like a GPU's platform, it knows nothing of ATOM until it is patched."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def graph_pool_handle(cls):
        return 0, 0


os.environ["CUDA_VISIBLE_DEVICES"] = ""  # without which vLLM turns Triton off where it finds no driver
os.environ["ATOM_FIXED_DRAFTS"] = "1"  # as the core's are on a GPU
vllm.platforms.current_platform = AbsentGpu()
plugin.register = functools.partial(plugin._register_on_gpu, AbsentGpu)
importlib.import_module("vllm.v1.worker.cpu.shm")  # vLLM's own stand-ins for streams, events and pinned memory
torch.cuda.CUDAGraph = graphs.Graph
torch.cuda.graph = graphs.capturing

# These capture the platform and the stand-ins above.
from vllm.distributed.parallel_state import GroupCoordinator  # noqa: E402
from vllm.v1.worker import gpu_worker  # noqa: E402

from atom_vllm.scheduler import AtomScheduler  # noqa: E402

GroupCoordinator.graph_capture = lambda group, context=None: contextlib.nullcontext(context)
AtomScheduler._on_cpu = mock.PropertyMock(return_value=False)  # it goes by the type of the device


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot = mock.Mock(free_memory=0)  # only for the log, when the cache's size is given
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        """Given the cache's size, vLLM reads no device's memory, but also leaves out its profile of the graphs."""
        core = self.model_runner.get_model().core
        assert not core.has_caches_bound
        bound = []
        bind_cache = core.bind_cache

        def watch(name, *tensors):
            if name in core.cache_specs:  # a drafter's few pages stay until its real ones replace them
                bound.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors)
            bind_cache(name, *tensors)

        core.bind_cache = watch
        size = super().determine_available_memory()
        assert bound, "the profile has not run the model"
        self.model_runner.profile_cudagraph_memory()
        gc.collect()
        assert not any(storage() for storage in bound), "a cache that was only for profiling is still there"
        return size

    def compile_or_warm_up_model(self):
        self.model_runner._dummy_run(4, is_profile=True)  # as FlashInfer's autotuning does, if a user forces it
        return super().compile_or_warm_up_model()
