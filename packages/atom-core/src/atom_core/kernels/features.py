"""What only some back ends take. A back end lists its own, and a model says which it needs."""

from collections.abc import Collection, Mapping
from enum import Enum, auto

from atom_core.errors import UnsupportedError


class Feature(Enum):
    """An op, a form of an op's arguments, or a way of running a model."""

    BIDIRECTIONAL_ATTENTION = auto()
    """`packed_attention`."""
    CAPPED_ACTIVATION = auto()
    """`Activation.gate_cap` and `up_cap`."""
    CHUNKED_ATTENTION = auto()
    """`chunked_plan`."""
    CONVERTED_WEIGHTS = auto()
    """Matrices that are converted as they load, have terms besides scales and zeros, or lack `on_gpus`."""
    CROSS_ATTENTION = auto()
    """Plans that are updated from the host's memory, with a request for each token."""
    CUSTOM_OPS = auto()
    """`custom`."""
    DECAY_BY_CHANNEL = auto()
    """In `DeltaGates`, with `min_log_decay`."""
    IMAGE_SPANS = auto()
    """`PagedBatch.image_spans`."""
    LORA = auto()
    """`add_low_rank`, `replace_rows`, `gated_mlp_with_loras` and `moe_with_loras`."""
    NARROWED_PLANS = auto()
    """`narrow_plan`."""
    PLANS_IN_REPLAY = auto()
    """A decode's plans have one `launch_shape`, so `plan_decode` and the sampler's ops can join a step's replay."""
    PYTHON_IN_STEP = auto()
    """Python that reads a step's data, which a captured graph would leave out."""
    QUANTIZED_EMBEDDINGS = auto()
    """`embed_quantized`."""
    SQUARED_RELU = auto()
    """`Activation.squared_relu`."""
    VISION_VARIANTS = auto()
    """Vision encoders that use ops in other ways than Qwen3-VL's and Kimi's, or index with tensors on the CPU."""


Needs = Mapping[Feature, str]
"""Features, each with the part of a model that needs it, in words for a message."""

ON_CPU = frozenset(Feature)
ON_GPU: frozenset[Feature] = frozenset()
"""It is here, and not with the GPU back ends, because a host's front process asks before it imports any of them."""


def require(features: Collection[Feature], needs: Needs) -> None:
    """Raises UnsupportedError for the first need that a back end with these features does not meet."""
    for feature, user in needs.items():
        if feature not in features:
            raise UnsupportedError(f"ATOM runs {user} only on a CPU. Unset ATOM_GPU and ATOM_KERNELS.")
