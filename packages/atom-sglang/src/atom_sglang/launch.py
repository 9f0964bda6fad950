"""The start of SGLang's processes: where they meet, and how a refusal in one of them reaches the user."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import psutil
import zmq
from sglang.srt.arg_groups.model_override_base import resolving_view

from atom_core.errors import RefusalError
from atom_core.hosting import exits, loopback, quick_start, releases
from atom_sglang import compat, release_check
from atom_sglang.names import NAME

# Ranks open such a file again whenever they make a group, so it stays until this process ends.
_rendezvous_files: list[IO[bytes]] = []


def start_processes(
    original: Any,
    cls: type,
    server_args: Any,
    init_tokenizer_manager_func: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps the start that `Engine` and the HTTP server share."""
    server_args.resolve_once()
    if resolving_view(server_args).attention_backend != NAME:  # on a GPU, the model may have stayed with SGLang
        return original(cls, server_args, init_tokenizer_manager_func, *args, **kwargs)
    with _undoing_on_refusal() as undo, exits.collecting():

        def make_manager(*arguments: Any, **options: Any) -> Any:
            made = init_tokenizer_manager_func(*arguments, **options)
            undo.callback(_close_sockets, made[0])
            return made

        with meeting_locally() if server_args.nnodes == 1 else contextlib.nullcontext():
            started = original(cls, server_args, make_manager, *args, **kwargs)
        manager, _, _, _, watchdog, *_ = started
        if releases.SGLANG.is_newer and manager is not None:  # other nodes have no manager
            undo.callback(watchdog.stop)  # or it would kill this process once the others end
            release_check.run(manager)
    return started


def prefer_forking(configure: Any, server_args: Any) -> None:
    """Wraps SGLang's choice to spawn its processes, each of which would import it again and keep its own copy."""
    configure(server_args)
    args = resolving_view(server_args)
    # The DP controller starts its ranks from threads, and binding to a NUMA node needs a new program.
    if compat.is_command() and args.dp_size == args.attn_dp_size == 1 and args.numa_node is None:
        quick_start.prepare_to_fork()
        multiprocessing.set_start_method("fork", force=True)


def relay_refusal(original: Any, process: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the making of a scheduler or of the DP controller. SGLang would print a traceback, and kill the caller."""
    with exits.relaying():
        original(process, *args, **kwargs)


def meeting_locally() -> contextlib.AbstractContextManager[None]:
    """Ranks that start meanwhile meet through a file, since torch's TCP rendezvous listens on every interface."""
    # It has no name, so nothing is left behind however the server ends.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    _rendezvous_files.append(file)
    rendezvous = f"file:///proc/{os.getpid()}/fd/{file.fileno()}"
    return loopback.by_default(
        {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": rendezvous, "SGLANG_HOST_IP": loopback.ADDRESS}
    )


@contextlib.contextmanager
def _undoing_on_refusal() -> Iterator[contextlib.ExitStack]:
    """A caller of `Engine` may go on after a refusal, and has no engine to shut down."""
    undo = contextlib.ExitStack()
    undo.callback(_end_children, spared=set(psutil.Process().children(recursive=True)))
    try:
        yield undo
    except RefusalError:
        undo.close()
        raise


def _end_children(spared: set[psutil.Process]) -> None:
    children = set(psutil.Process().children(recursive=True)) - spared
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=5)


def _close_sockets(manager: Any) -> None:
    """The garbage collector would otherwise wait for them without end."""
    for context in {value.context for value in vars(manager).values() if isinstance(value, zmq.Socket)}:
        context.destroy(linger=0)
