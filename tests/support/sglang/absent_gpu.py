"""SGLang's own decode graphs and ATOM's start-up for a GPU, with only the device replaced.

Import this first, with Triton's interpreter on. SGLang's processes must fork from this one.
"""

# ruff: noqa: E402
import contextlib
import os

import torch
from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt.distributed.parallel_state import GraphCaptureContext, GroupCoordinator
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

from atom_core.hosting import patching
from atom_sglang import patches
from atom_sglang.guards import arguments
from atom_sglang.log import logger
from atom_sglang.names import SERVING
from atom_sglang.platform import AtomCpuPlatform
from tests.support.gpu import graphs, interpreter  # noqa: F401

_CAPTURE_DECODE_GRAPH = cuda_graph_setup.capture_decode_graph


class _CountedGraph(graphs.Graph):
    def replay(self):
        super().replay()
        with open(os.environ["REPLAYS"], "a") as file:
            file.write(".")


def _capture_decode_graph(*, model_runner, prefill_runner=None):
    """SGLang's own goes by the device's name."""
    runner = DecodeCudaGraphRunner(model_runner)
    logits = [output.next_token_logits for output in runner.backend._outputs.values()]
    assert len(logits) == 2
    assert logits[0].data_ptr() == logits[1].data_ptr(), "each graph keeps logits of its own"
    return cuda_graph_setup.GraphCapture(runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0)


def without_graphs():
    """As a GPU is under speculation."""
    AtomCpuPlatform.capabilities = type(AtomCpuPlatform.capabilities)()
    cuda_graph_setup.capture_decode_graph = _CAPTURE_DECODE_GRAPH


def _with_host_steps(args, apply_cpu_defaults=arguments.apply_cpu_defaults):
    apply_cpu_defaults(args)
    args.disable_overlap_schedule = args.speculative_algorithm is not None
    args.sampling_backend = "pytorch"


os.environ[SERVING] = "1"
arguments.apply_cpu_defaults = _with_host_steps
TpModelWorker.forward_batch_generation = TpModelWorker.forward_batch_generation.__wrapped__
patching.apply(patches.host_steps(), logger)
AtomCpuPlatform.capabilities = type(AtomCpuPlatform.capabilities)(graph_capture=True)
cuda_graph_setup.capture_decode_graph = _capture_decode_graph
GroupCoordinator.graph_capture = lambda group, *args, **kwargs: contextlib.nullcontext(GraphCaptureContext(None))
ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
torch.cuda.CUDAGraph = _CountedGraph
torch.cpu.graph = graphs.capturing
torch.cpu.graph_pool_handle = lambda: (0, 0)
torch.cpu.is_current_stream_capturing = lambda: False
