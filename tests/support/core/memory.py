"""Makes ATOM see a memory that is too small for a tiny model."""

import bisect

from atom_core import machine
from atom_core.layers.moe.experts import Experts
from atom_core.runtime.budget import room_for_weights


def leave_room(monkeypatch, room):
    """For this many bytes of weights. Processes that fork from this one see the same."""
    size = bisect.bisect_left(range(4 * room), room, key=lambda size: room_for_weights(machine.Memory(size, size)))
    monkeypatch.setattr(machine, "usable_memory", lambda: machine.Memory(size, size))


def without_half_the_experts(model):
    """The bytes of a loaded model's other weights."""
    return model.weight_bytes - sum(one.weight_bytes for one in model.modules() if isinstance(one, Experts)) // 2
