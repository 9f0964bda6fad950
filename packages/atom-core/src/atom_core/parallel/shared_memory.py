"""Connects TP ranks that are on one machine. Their memory has no name, so no crash can leave it behind."""

import fcntl
import logging
import mmap
import os
import secrets
import weakref
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import distributed

from atom_core.parallel.groups import Group, Groups
from atom_core.runtime.channel import Channel

logger = logging.getLogger(__name__)


class _Address(NamedTuple):
    """Where the first rank holds the memory open."""

    process: int
    descriptor: int
    token: int
    """In the file's label. On another machine, or in another container, the first two may mean something else."""

    @property
    def path(self) -> str:
        return f"/proc/{self.process}/fd/{self.descriptor}"


def with_channel(groups: Groups, size: int) -> Groups:
    """Every TP rank must call this, with the bytes that its kernels need, or 0 if they have no collectives."""
    tp = groups.tp
    if tp.size == 1 or tp.handle is None:
        return groups
    descriptor = _join(tp, size)
    if tp.largest(int(descriptor is None)):
        if descriptor is not None:
            os.close(descriptor)
        logger.info("ATOM is using gloo between its TP ranks, since they cannot all share memory.")
        return groups
    assert descriptor is not None
    memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    channel = Channel(memory, descriptor, tp.rank, tp.size, tp.traffic.counters)
    weakref.finalize(channel, os.close, descriptor)
    return replace(groups, tp=replace(tp, channel=channel))


def _join(group: Group, size: int) -> int | None:
    """The group's file, with this rank's byte locked, or None if it is out of reach."""
    message = torch.zeros(len(_Address._fields), dtype=torch.int64)
    if group.rank == 0:
        message = torch.tensor(_create(size))
    distributed.all_reduce(message, group=group.host_handle or group.handle)
    address = _Address(*message.tolist())
    descriptor = address.descriptor if group.rank == 0 else _open(address)
    if descriptor is None:
        return None
    if size == 0 or os.fstat(descriptor).st_size != size:
        os.close(descriptor)
        return None
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, group.rank)
    return descriptor


def _create(size: int) -> _Address:
    token = secrets.randbits(63)
    descriptor = os.memfd_create(f"atom-{token}")
    os.ftruncate(descriptor, size)
    return _Address(os.getpid(), descriptor, token)


def _open(address: _Address) -> int | None:
    try:
        is_ours = os.readlink(address.path).startswith(f"/memfd:atom-{address.token} ")
        return os.open(address.path, os.O_RDWR) if is_ours else None
    except OSError:
        return None
