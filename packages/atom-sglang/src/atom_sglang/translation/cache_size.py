"""The size of SGLang's cache."""

from typing import Any

from sglang.srt.runtime_context import get_schedule, get_server_args

from atom_core.errors import NoRoomError
from atom_core.hosting import startup
from atom_core.runtime.budget import GIB
from atom_sglang.translation import checkpoint

_EMPTY_SLOTS = 1 << 22


def on_cpu(original: Any, configurator: Any, pre_model_load_memory: float) -> int:
    """SGLang would take nearly all of the machine's free memory, whatever the cgroup allows."""
    core = configurator.model.core
    schedule = get_schedule()
    if not core.is_causal:
        (placeholder,) = checkpoint.cache_specs(core)
        return int(2 * core.context.max_tokens + schedule.page_size) * placeholder.bytes_per_token
    # The state comes out of this size too, and SGLang applies --max-total-tokens afterwards.
    tokens = None if configurator.model_config.atom_has_state else schedule.max_total_tokens
    size = startup.cache_bytes(
        core,
        longest=configurator.model_config.context_len,
        requests=schedule.max_running_requests,
        page_size=schedule.page_size,
        exact=tokens
        and (tokens + schedule.page_size) * sum(spec.bytes_per_token for spec in checkpoint.cache_specs(core)),
        # As the user gave it: the resolved default is meant for a GPU.
        fraction=get_server_args().mem_fraction_static,
        speculator=configurator.model.speculator,
    )
    # The smallest, since all ranks must schedule alike.
    size = -int(core.context.groups.ep.largest(-size))
    if configurator.model_config.atom_has_state:
        size = int(configurator._handle_max_mamba_cache(size / GIB) * GIB)
        if size <= 0:
            raise NoRoomError("ATOM has no memory for the cache beside the states. Lower --max-running-requests.")
    if not startup.bytes_per_token(core):
        # Its slots hold nothing, so its share would give billions of them, and SGLang keeps a list of the free ones.
        *_, placeholder = checkpoint.cache_specs(core)
        size = min(size, max(2 * configurator.model_config.context_len, _EMPTY_SLOTS) * placeholder.bytes_per_token)
    return size


def on_gpu(original: Any, configurator: Any, pre_model_load_memory: float) -> int:
    """SGLang's own size, less the drafter's caches."""
    size = original(configurator, pre_model_load_memory)
    return startup.leave_room_for_drafts(size, configurator.model.speculator)
