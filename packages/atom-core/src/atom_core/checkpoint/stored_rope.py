"""What a file format does to a model's RoPE. The GGUF reader records it in the config that it makes."""

from atom_core.checkpoint.config import Config

INTERLEAVED_KEY = "gguf_interleaved_rope"
DIVISORS_KEY = "gguf_rope_factors"


def has_interleaved_rows(config: Config) -> bool:
    """Whether the rows of each query and key are stored with their two halves interleaved."""
    return config.flag(INTERLEAVED_KEY, False)


def frequency_divisors(config: Config, count: int) -> list[float] | None:
    """A scaling that is stored as one number for each frequency, in place of its type and parameters."""
    return config.numbers(DIVISORS_KEY, count) if config.has(DIVISORS_KEY) else None
