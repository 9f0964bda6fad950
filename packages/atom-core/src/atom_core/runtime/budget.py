"""How much memory a host on a CPU should give to the weights, to the cache and to logits."""

from atom_core.errors import NoRoomError
from atom_core.machine import Memory

MIB = 1 << 20
GIB = 1 << 30
# A CPU's memory also serves everything else on the machine, so by default most of it is left alone.
_DEFAULT_SHARE = 0.25
# Each byte of it is taken from the experts, and so sends more tokens to the disk.
_SHARE_BESIDE_PAGED_EXPERTS = 1 / 16
_MAX_SHARE = 0.9
_STEP_BYTES = 256 * MIB
_STEP_SHARE = 1 / 64
_LOGIT_BYTES = 64 * MIB
MORE_ROOM = "Give the process more memory, or serve a smaller or a quantized model."


def logit_rows(vocab_size: int) -> int:
    """The most rows of float32 logits to hold at once. A step of 2,048 tokens could otherwise take gigabytes."""
    return max(1, _LOGIT_BYTES // (4 * vocab_size))


def room_for_weights(memory: Memory) -> int:
    """What is available, less what steps need for their activations. A larger memory serves wider models."""
    for_steps = min(_STEP_BYTES, memory.available // 2) + int(_STEP_SHARE * memory.available)
    return memory.available - for_steps


def paged_cache_budget(spare: int, *, one_request: int, all_requests: int, exact: int | None = None) -> int:
    """As `cache_budget`, out of the bytes that paged experts can `spare`."""
    if spare <= 0:
        raise NoRoomError(f"No memory is left for the cache beside one layer's experts. {MORE_ROOM}")
    return exact or _default_size(spare, _SHARE_BESIDE_PAGED_EXPERTS, one_request, all_requests)


def _default_size(room: int, share: float, one_request: int, all_requests: int) -> int:
    return int(min(max(share * room, one_request), all_requests, _MAX_SHARE * room))


def cache_budget(
    memory: Memory,
    *,
    weights: int,
    private: int,
    one_request: int,
    all_requests: int,
    exact: int | None = None,
    fraction: float | None = None,
) -> int:
    """All sizes are bytes.

    `weights` are those in mapped files, and `private` is all else that the process holds, its copies of weights too.
    `one_request` and `all_requests` are the cache for one, and for the most concurrent, requests of full length.
    The user may have asked for an `exact` size, or for the whole process to take a `fraction` of the memory.
    """
    # Mapped weights count as available, but evicting them would put the disk in every step.
    room = memory.available - weights
    situation = (
        f"this process may use {memory.total / GIB:.2f} GiB, of which {memory.available / GIB:.2f} GiB is available, "
        f"and the mapped weights take {weights / GIB:.2f} GiB of that"
    )
    if exact is not None:
        size = exact
        room = memory.available
    elif fraction is not None:
        size = int(fraction * memory.total) - weights - private
    else:
        size = _default_size(room, _DEFAULT_SHARE, one_request, all_requests)
    if size <= 0:
        raise NoRoomError(f"No memory is left for the cache: {situation}. {MORE_ROOM}")
    if size > room:
        raise NoRoomError(f"A cache of {size / GIB:.2f} GiB does not fit: {situation}. Ask for a smaller one.")
    return size
