"""vLLM's own start-up for a GPU, with only the device replaced. Import this before vLLM, with Triton's interpreter on.

A graph here is a list of the launches and torch ops that its capture met. Its replay runs no other Python, and so
shows what a device would: a step that needs Python between its launches, or moves a buffer, gives wrong tokens.
"""

import contextlib
import gc
import weakref
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from atom_core.kernels.triton.launching import Launcher
from atom_vllm import gpu
from atom_vllm.platform import AtomCpuPlatform

_launch = Launcher.launch
replayed = []
"""The size of each graph that was replayed, in actions."""


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture has read from the device"
        call = partial(function, *args, **kwargs or {})
        result = call()
        if not function.is_view and "empty" not in function.__name__:
            self.actions.append(partial(_again, call, result))
        return result

    def launch(self, launcher, *arguments):
        """A device's capture runs no kernel either."""
        self.actions.append(partial(_launch, launcher, *arguments))

    def replay(self):
        replayed.append(len(self.actions))
        with _disable_current_modes():
            for action in self.actions:
                action()


def _again(call, earlier):
    result = call()
    for part in tree_leaves(result):
        if isinstance(part, torch.ScriptObject) and hasattr(part, "wait"):
            part.wait()
    for old, new in zip(tree_leaves(earlier), tree_leaves(result), strict=True):
        if torch.is_tensor(old) and old is not new:
            old.copy_(new)


@contextlib.contextmanager
def _capturing(graph, *args, **kwargs):
    Launcher.launch = lambda launcher, *arguments: graph.launch(launcher, *arguments)
    try:
        with graph:
            yield
    finally:
        Launcher.launch = _launch


def _take_over(platform, vllm_config):
    from atom_vllm import patches

    patches.apply_to_config()
    vllm_config.scheduler_config.async_scheduling = False
    gpu.take_over(vllm_config)


def __getattr__(name):
    """The worker's class, which may be made only once vLLM has its platform."""
    if name != "Worker":
        raise AttributeError(name)
    from atom_vllm.worker import AtomWorker  # noqa: I001
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = _capturing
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
            self.model_runner._dummy_run(4, is_profile=True)  # as FlashInfer's autotuning does, if a user forces it
            return StockWorker.compile_or_warm_up_model(self)

    globals()[name] = Worker
    return Worker


AtomCpuPlatform.support_static_graph_mode = staticmethod(lambda: True)
AtomCpuPlatform.apply_config_platform_defaults = classmethod(_take_over)
