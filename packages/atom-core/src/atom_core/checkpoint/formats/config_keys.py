"""The keys that each quantizer writes. One that is not listed might change what the stored bytes mean, and is refused.

A listed key is read in its format's file, or it is one of these:
- It records how the weights were found, as a calibration set or a damping does.
- It picks another program's kernels.
- It repeats what the stored tensors show, such as which modules are quantized.
- It allows activations or a cache to be rounded, and ATOM keeps them more exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atom_core.checkpoint.config import Config

COMMON_KEYS = "quant_method modules_to_not_convert ignored_layers dequantize producer "
CACHE_KEYS = "kv_cache_scheme kv_cache_quant_algo kv_cache_dtype "


@dataclass(frozen=True)
class KnownKeys:
    """Those of one section of a `quantization_config`."""

    names: str
    """The keys that may have any value, with blanks between them."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The keys that must have one of these values."""

    def check(self, section: Config) -> None:
        """An unknown key passes if it is null, false or empty, since it then turns nothing on."""
        section.require(self.only)
        known = {*self.names.split(), *self.only}
        for key, value in section.values.items():
            if key not in known and value:
                reason = "ATOM does not know that setting. If it only records how the weights were made, remove it"
                raise section.invalid(key, reason)


def read_block_size(section: Config, key: str) -> tuple[int, int]:
    """The rows and columns of the weights that share a scale."""
    sizes = section.integers(key)
    if len(sizes) != 2 or 0 in sizes:
        raise section.invalid(key, "must be a number of rows and a number of columns")
    return sizes[0], sizes[1]
