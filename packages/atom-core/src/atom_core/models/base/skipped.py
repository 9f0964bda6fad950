"""Patterns for the stored tensors that a language model leaves out on purpose. Any other that is left is an error."""

from atom_core.parallel.groups import Groups

NEVER_USED = (
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    # The scales of activations, and those of a cache that is not FP8.
    r".*\.([qkv]|kv|prob|(\w+_)?(input|output|activation))_(scale|zero_point)",
    r".*\.input_(global_scale|scale_ub)",
)
OUTPUT_LAYER = r"lm_head\..*"
VISION_ENCODER = r"vision_encoder\..*"
DRAFT_HEADS = r"(model\.)?mtp\..*"
BESIDE_DRAFT_HEAD = r"model\.mtp\..*|mtp\.\d+\.(embed_tokens|emb|head|shared_head\.head|layers)\..*"
"""The first head's copies of the embeddings and the output layer, and the heads after it."""


def layer(index: int) -> str:
    """All of one decoder layer."""
    return rf"model\.layers\.{index}\..*"


def of_other_stages(groups: Groups, num_layers: int) -> list[str]:
    """What the other pipeline stages load."""
    local_layers = groups.local_layers(num_layers)
    patterns = [layer(index) for index in range(num_layers) if index not in local_layers]
    if not groups.is_first_stage:
        patterns.append(r"model\.embed_tokens\..*")
    if not groups.is_last_stage:
        patterns += [OUTPUT_LAYER, r"classifier\..*", r"model\.norm\..*"]
    return patterns
