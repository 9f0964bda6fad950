"""Settings that llama.cpp's converter leaves out, or once did. Only the released model that a file is tells them."""

from typing import NamedTuple

from atom_core.checkpoint.gguf.keys import Keys
from atom_core.errors import cannot_load


class _Windowed(NamedTuple):
    name: str
    rope_base: float
    widths: tuple[int, int, int, int]
    """Of the residual and the MLP, and the counts of heads and KV heads. Merges of a model keep these."""
    window: int
    context: int | None = None
    """Tells it from a later model of the same widths, which has no window."""


# Mistral's other models have no window, and differ in RoPE's base or in their widths.
_WINDOWED = (
    _Windowed("mistral", 1e4, (4096, 14336, 32, 8), window=4096),
    _Windowed("ministral", 1e8, (4096, 12288, 32, 8), window=32768),
    _Windowed("danube", 1e4, (2560, 6912, 32, 8), window=4096, context=16384),
    _Windowed("phi-3", 1e4, (3072, 8192, 32, 32), window=2048, context=4096),  # as Unsloth recast it
)
_WIDTHS = ("embedding_length", "feed_forward_length", "attention.head_count", "attention.head_count_kv")

# By the count of experts, the hidden size and whether scores are sigmoids: the groups, and how many a token may use.
_EXPERT_GROUPS = {
    (160, 5120, False): (8, 3),  # DeepSeek-V2
    (64, 2048, False): (1, 1),  # DeepSeek-V2-Lite
    (256, 7168, True): (8, 4),  # DeepSeek-V3 and R1
    (384, 7168, True): (1, 1),  # Kimi-K2
    (64, 2048, True): (1, 1),  # Moonlight
}


def lost_window(keys: Keys) -> int | None:
    """The window of the Mistral that a `llama` file comes from, if its context is longer and it states none."""
    was_extended = keys.number("rope.scaling.factor", 1.0) > 1
    if keys.has("attention.sliding_window") or was_extended:
        return None
    widths = tuple(keys.integer(key, 0) for key in _WIDTHS)
    metadata = keys.header.metadata
    naming = (key for key in metadata if key.startswith("general.") and key.endswith(("name", "repo_url")))
    names = " ".join(str(metadata[key]) for key in naming).lower()
    for model in _WINDOWED:
        is_kin = keys.number("rope.freq_base", 1e4) == model.rope_base and (
            widths == model.widths or model.name in names
        )
        context = keys.integer("context_length")
        if is_kin and context > model.window and model.context in (None, context):
            return model.window
    return None


def stated_expert_groups(keys: Keys) -> tuple[int, int]:
    """How many groups the experts form, by default one, and how many of them a token may use."""
    num_groups = keys.integer("expert_group_count", 1) or 1
    return num_groups, keys.integer("expert_group_used_count", None if num_groups > 1 else 1) or 1


def expert_groups(keys: Keys, is_sigmoid: bool) -> tuple[int, int]:
    """The same for a `deepseek2` file, whose model may have had groups before there were keys for them."""
    if keys.has("expert_group_count"):
        return stated_expert_groups(keys)
    released = (keys.integer("expert_count"), keys.integer("embedding_length"), is_sigmoid)
    if released in _EXPERT_GROUPS:
        return _EXPERT_GROUPS[released]
    # V2-Lite and what was pruned from it: they alone have neither compressed queries nor sigmoids.
    if not is_sigmoid and not keys.integer("attention.q_lora_rank", 0):
        return 1, 1
    raise cannot_load(
        f"{keys.header.path} lacks deepseek2.expert_group_count, which limits the groups of experts for a token",
        "Convert the model again with a current llama.cpp, or use its safetensors checkpoint.",
    )
