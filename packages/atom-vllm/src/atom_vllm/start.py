"""The start of an engine: a refusal reaches the user from any process, and an untested release is checked."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import EngineCoreProc

from atom_core.errors import NoRoomError
from atom_core.hosting import exits, releases
from atom_vllm import checkpoint
from atom_vllm.log import logger

_run_engine_core = EngineCoreProc.run_engine_core


def run_engine_core(*args: Any, **kwargs: Any) -> Any:
    """An engine's process begins here. vLLM would load the plugins from within the call that `start_engine` wraps."""
    load_general_plugins()
    return _run_engine_core(*args, **kwargs)


@contextlib.contextmanager
def launch_engines(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Wraps the front process's wait for its engines."""
    with exits.collecting(), launch(*args, **kwargs) as launched:
        yield launched


def start_engine(initialize: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructor of an engine, which starts its workers."""
    with exits.relaying(), exits.collecting():
        initialize(engine, *args, **kwargs)
        if releases.VLLM.is_newer and checkpoint.is_served(engine.vllm_config):
            from atom_vllm import host_check

            try:
                host_check.run(engine)
            except Exception:
                engine.shutdown()
                raise
            if not engine.vllm_config.parallel_config.data_parallel_index:
                releases.VLLM.warn_of_newer(logger)


def refuse_small_cache(check: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Wraps vLLM's exact check of the cache's size, for what the estimate from the headers has let pass."""
    try:
        check(*args, **kwargs)
    except ValueError as error:
        raise NoRoomError(
            "ATOM's cache is a little too small for one request of the context length. "
            "Lower --max-model-len, give --max-model-len -1 to have it fitted, or give the cache more memory."
        ) from error
