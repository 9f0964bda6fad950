"""Fails a request whose result is not finite or came from a damaged file. Omni would encode it as a black image."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm_omni.diffusion.data import DiffusionOutput

from atom_core.checkpoint.watch import FileWatch
from atom_omni.components import Components
from atom_omni.log import logger
from atom_vllm.log import shorten_paths

_OVERFLOW = (
    "ATOM computed a result that is not finite, most likely because an activation overflowed float16. "
    "Run the pipeline with the dtype bfloat16 or float32."
)
_NOT_FINITE = (
    "ATOM computed a result that is not finite. Use a smaller guidance scale. "
    "If every request fails, a weight is NaN or infinite: download or export the checkpoint again."
)


class Inspector:
    """Judges the results of one pipeline."""

    def __init__(self, pipeline: nn.Module, files: FileWatch, dtype: torch.dtype) -> None:
        self._files = files
        self._advice = _OVERFLOW if dtype == torch.float16 else _NOT_FINITE
        self._saw_non_finite = False
        parts = Components.of(pipeline)
        for module in (*parts.denoisers.values(), *(getattr(vae, "decoder", vae) for vae in parts.vaes.values())):
            module.register_forward_hook(self._look)

    def begin(self) -> None:
        """Forget earlier requests."""
        self._saw_non_finite = False

    def fault(self, result: Any) -> str | None:
        """The cause and the remedy, if `result` must not be sent."""
        if damage := self._files.damage():
            return damage
        if tensors := list(_float_tensors(result)):
            sound = all(tensor.isfinite().all() for tensor in tensors)
        else:  # the pipeline has already made pixels of it, in which NaN no longer shows
            sound = not self._saw_non_finite
        return None if sound else self._advice

    def _look(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._saw_non_finite |= not all(tensor.isfinite().all() for tensor in _float_tensors(output))


def _float_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _float_tensors(item)


def begin_batch(execute: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the run of a batch, or of one step of it."""
    if runner.inspector and not runner.state_cache:
        runner.inspector.begin()
    return execute(runner, *args, **kwargs)


def inspect(prepare: Callable[..., Any], runner: Any, output: Any, sampling_params: Any) -> Any:
    """Wraps the last stop of each request's result inside the worker."""
    if runner.inspector and not (output.error or output.aborted):
        result = output.media.video.tensor if output.media else output.output
        if fault := runner.inspector.fault(result):
            logger.error("A request failed: %s", fault)
            return DiffusionOutput(error=shorten_paths(fault))
    return prepare(runner, output, sampling_params)
