"""Two network namespaces, joined by a veth pair."""

import contextlib
import os
import subprocess

ADDRESSES = ("10.77.0.1", "10.77.0.2")
# SGLang takes ranks that share /dev/shm for neighbours, and would wait for them on loopback.
WITH_OWN_SHARED_MEMORY = ("sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def namespaces():
    return [f"atom-{os.getpid()}-{node}" for node in range(2)]


@contextlib.contextmanager
def two_nodes():
    """For each node, the words that run a command on it."""
    names = namespaces()
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield [("ip", "netns", "exec", name, *WITH_OWN_SHARED_MEMORY) for name in names]
