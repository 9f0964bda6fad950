"""Keeps the ranks of one machine from listening to other machines. The hosts do not authenticate that traffic."""

import contextlib
import os
import socket
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import distributed

ADDRESS = "127.0.0.1"
# Gloo would otherwise listen on the address of the machine's name.
_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_serving: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_initialize_stock_store = distributed.TCPStore.__init__  # type: ignore[attr-defined]


def initialize_store(
    store: Any,
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *others: Any,
    **options: Any,
) -> None:
    """torch's constructor of a rendezvous listens on every interface. Given loopback, this one keeps to it."""
    joins_a_server = options.get("multi_tenant") and port in _serving
    serves = is_master and host_name in (ADDRESS, "localhost") and not joins_a_server
    if serves and options.get("master_listen_fd") is None:
        listener = socket.create_server((ADDRESS, port))
        port = listener.getsockname()[1]
        options["master_listen_fd"] = listener.detach()
    _initialize_stock_store(store, host_name, port, world_size, is_master, *others, **options)
    if serves:
        _serving[store.port] = store


class Store(distributed.TCPStore):  # type: ignore[name-defined,misc]
    """A rendezvous that keeps to loopback if that is its address."""

    __init__ = initialize_store


@contextlib.contextmanager
def by_default(hosts_variables: Mapping[str, str]) -> Iterator[None]:
    """For the processes and groups that start meanwhile, sets the variables that the user has not."""
    unset = {name: value for name, value in {**_INTERFACES, **hosts_variables}.items() if not os.environ.get(name)}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
