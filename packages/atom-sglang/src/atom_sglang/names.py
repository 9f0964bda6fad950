"""The names that SGLang knows ATOM's parts by."""

from atom_core.registry import Architecture, Capability

NAME = "atom"
"""Of the platform, the attention back end and the sampler."""
SERVING = "_ATOM_SGLANG_ON_GPU"
"""The variable by which the front process tells the others that ATOM serves on a GPU."""


def host_name(row: Architecture) -> str:
    """What SGLang is told that an architecture is. By its own name one with compressed caches would get other pools."""
    name = row.alias or row.name
    return f"{name}WithPackedCaches" if Capability.COMPRESSED_CACHE in row.capabilities else name
