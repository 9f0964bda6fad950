"""Follows a batch through its denoising steps, to report its progress and to stop it when it is cancelled."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from torch import distributed
from vllm_omni.diffusion.cancellation import check_request_cancellation

from atom_core.hosting import patching
from atom_omni.log import logger
from atom_omni.serving import pipelines, signals


class Steps:
    """The steps of one batch."""

    def __init__(self, pipeline: Any, requests: list[Any], parallel_config: Any) -> None:
        self._pipeline = pipeline
        self._requests = requests
        self._parallel_config = parallel_config
        self._began_at: float | None = None
        self._done = 0

    @property
    def began(self) -> bool:
        """Whether the denoiser has been called."""
        return self._began_at is not None

    def before_pass(self) -> None:
        if self._began_at is None:
            self._began_at = time.monotonic()
            # Not at load, since some pipelines change their scheduler with the request.
            scheduler = type(getattr(self._pipeline, "scheduler", None))
            if patching.exists(step := f"{scheduler.__module__}:{scheduler.__qualname__}.step"):
                patching.wrap(step, _step)
        # Among ranks this is a collective, and they may make different numbers of passes.
        if self._parallel_config.world_size == 1:
            check_request_cancellation()

    def after_step(self, scheduler: Any) -> None:
        if scheduler is not getattr(self._pipeline, "scheduler", None):
            return
        self._done += 1
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is not None and distributed.get_rank() == 0:
            self._report(len(timesteps) - (getattr(scheduler, "begin_index", None) or 0))
        if self._parallel_config.pipeline_parallel_size == 1:  # or else only the last rank would be here
            check_request_cancellation()

    def _report(self, total: int) -> None:
        if self._done == 1 and total > 1 and self._began_at is not None:
            seconds = time.monotonic() - self._began_at
            logger.info(
                "Request %s took %.1f s for the first of its %d steps. The others will take about %s.",
                ", ".join(request.request_id for request in self._requests),
                seconds,
                total,
                timedelta(seconds=round(seconds * (total - 1))),
            )
        names = (request.cancellation_signal for request in self._requests if request.cancellation_signal)
        signals.report(names, min(100 * self._done // max(total, 1), 99))  # the VAE has yet to run


_current: ContextVar[Steps | None] = ContextVar("atom_steps", default=None)


def watch(pipeline: Any, od_config: Any) -> None:
    """Once, after loading."""
    pipeline.supports_request_cancellation = True
    for denoiser in pipelines.denoisers(pipelines.unwrapped(pipeline, od_config)):
        denoiser.register_forward_pre_hook(_before_pass)


@contextlib.contextmanager
def following(pipeline: Any, od_config: Any, requests: list[Any]) -> Iterator[Steps]:
    """Around the run of a batch on a watched pipeline."""
    steps = Steps(pipelines.unwrapped(pipeline, od_config), requests, od_config.parallel_config)
    token = _current.set(steps)
    try:
        yield steps
    finally:
        _current.reset(token)


def _before_pass(denoiser: Any, inputs: Any) -> None:
    if steps := _current.get():
        steps.before_pass()


def _step(step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    result = step(scheduler, *args, **kwargs)
    if steps := _current.get():
        steps.after_step(scheduler)
    return result
