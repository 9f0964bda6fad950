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
_serving: weakref.WeakValueDictionary[int, "Store"] = weakref.WeakValueDictionary()


class Store(distributed.TCPStore):  # type: ignore[name-defined,misc]
    """torch's rendezvous listens on every interface, whatever its address. Given loopback, this one keeps to it."""

    def __init__(
        self, host_name: str, port: int, world_size: int | None = None, is_master: bool = False, **options: Any
    ) -> None:
        joins_a_server = options.get("multi_tenant") and port in _serving
        serves = is_master and host_name in (ADDRESS, "localhost") and not joins_a_server
        if serves and options.get("master_listen_fd") is None:
            listener = socket.create_server((ADDRESS, port))
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
        super().__init__(host_name, port, world_size, is_master, **options)
        if serves:
            _serving[self.port] = self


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
