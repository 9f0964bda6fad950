"""The start of an engine: a refusal reaches the user, ranks meet on loopback, and an untested release is checked."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from vllm.plugins import load_general_plugins
from vllm.v1.engine.core import EngineCoreProc

from atom_core.errors import NoRoomError
from atom_core.hosting import exits, loopback, quick_start, releases
from atom_vllm.log import logger
from atom_vllm.translation import checkpoint

_run_engine_core = EngineCoreProc.run_engine_core


def run_engine_core(*args: Any, **kwargs: Any) -> Any:
    """An engine's process begins here. vLLM would load the plugins from within the call that `start_engine` wraps."""
    load_general_plugins()
    return _run_engine_core(*args, **kwargs)


@contextlib.contextmanager
def launch_engines(launch: Callable[..., Any], vllm_config: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Wraps the front process's wait for its engines."""
    with exits.collecting(), _addresses(vllm_config), launch(vllm_config, *args, **kwargs) as launched:
        yield launched


def start_engine(initialize: Callable[..., None], engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructor of an engine, which starts its workers."""
    with exits.relaying(), exits.collecting(), _addresses(vllm_config), _refusing_small_cache():
        initialize(engine, vllm_config, *args, **kwargs)
        if releases.VLLM.is_newer and checkpoint.is_served(vllm_config):
            from atom_vllm import release_check

            try:
                release_check.run(engine)
            except Exception:
                engine.shutdown()
                raise
            if not vllm_config.parallel_config.data_parallel_index:
                releases.VLLM.warn_of_newer(logger)


def prepare_to_fork(create_config: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of the config, after which each of vLLM's commands starts its engines or workers."""
    config = create_config(arguments, *args, **kwargs)
    quick_start.prepare_to_fork()
    return config


def keep_from_children(create_socket: Callable[..., socket.socket], *args: Any, **kwargs: Any) -> socket.socket:
    """A forked engine that outlives its front end would hold the port, and clients would wait there without end."""
    listener = create_socket(*args, **kwargs)
    os.register_at_fork(after_in_child=listener.close)
    return listener


def _addresses(vllm_config: Any) -> contextlib.AbstractContextManager[None]:
    """Loopback, unless a rank may be on another machine."""
    parallel = vllm_config.parallel_config
    launchers = {parallel.distributed_executor_backend, parallel.data_parallel_backend}
    is_local = parallel.nnodes == 1 and parallel.data_parallel_master_ip == loopback.ADDRESS
    if is_local and launchers <= {"uni", "mp"}:
        return loopback.by_default({"VLLM_HOST_IP": loopback.ADDRESS})
    return contextlib.nullcontext()


@contextlib.contextmanager
def _refusing_small_cache() -> Iterator[None]:
    """vLLM checks the cache's size exactly, and so may find what the estimate from the headers has let pass."""
    try:
        yield
    except ValueError as error:
        if traceback.extract_tb(error.__traceback__)[-1].name != "_check_enough_kv_cache_memory":
            raise
        raise NoRoomError(
            "ATOM's cache is too small for one request of the context length. "
            "Lower --max-model-len, give --max-model-len -1 to have it fitted, or give the cache more memory."
        ) from error
