"""What a checkpoint's config says about how its weights are stored, whichever format it is in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from atom_core.errors import CheckpointError
from atom_core.kernels.encodings import Encoding, encoding_spec
from atom_core.kernels.interface import FLOAT_DTYPES

_UNQUANTIZED = "unquantized"
_BESIDE_COMPRESSED = ("_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")
# The dtype of the tensor that holds a number format's codes. Any others are packed into int32.
_CONTAINERS = {"e4m3": torch.float8_e4m3fn, "signed": torch.int8, "e2m1": torch.uint8}


@dataclass(frozen=True)
class Scheme:
    """One way to store a quantized matrix: its encoding, and the block of weights that shares a scale."""

    encoding: Encoding
    block_rows: int | None = 1
    """None spans the matrix."""
    block_columns: int | None = None
    zeros: bool = False
    container: torch.dtype | None = None
    """The type that its bytes are stored as, if not the usual one."""
    global_scale: bool = False
    """Whether the scales are E4M3, under one float for the whole matrix."""
    reordered: bool = False
    """Whether a tensor says which group each input belongs to."""

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.container or _CONTAINERS.get(encoding_spec(self.encoding).number_format, torch.int32)

    @property
    def values_per_item(self) -> int:
        return self.stored_dtype.itemsize * self.encoding.values_per_byte


MXFP4 = Scheme(Encoding.FP4, block_columns=32)
MXFP8 = Scheme(Encoding.FP8, block_columns=32)
NVFP4 = Scheme(Encoding.FP4, block_columns=16, global_scale=True)
FP8_BY_TENSOR = Scheme(Encoding.FP8, block_rows=None)
FP8_BY_CHANNEL = Scheme(Encoding.FP8)


@dataclass(frozen=True)
class Packing:
    """How GPTQ or AWQ has packed its matrices. A module's own tensors may show other bits or another group size."""

    method: Literal["gptq", "awq"]
    bits: int
    group_size: int | None
    """None spans the row."""
    symmetric: bool | None = False
    """None if it may differ by module, or the config does not say."""
    reordered: bool = False
    zeros_less_one: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """The stored tensors decide which modules are quantized, since ignore lists are often incomplete."""

    schemes: Sequence[Scheme] = ()
    ignores: Callable[[str], bool] = lambda module: False
    name: str = _UNQUANTIZED
    packing: Packing | None = None
    is_decompressed: bool = False
    """Whether scales may be left beside weights that they have already been multiplied into."""

    @property
    def is_quantized(self) -> bool:
        return self.name != _UNQUANTIZED

    def spent(self, dtypes: Mapping[str, torch.dtype]) -> set[str]:
        """Of the tensors with these names and types, those that are left beside a decompressed matrix."""
        plain = (name for name in dtypes if self.is_decompressed and dtypes[name] in FLOAT_DTYPES)
        return {name + suffix for name in plain if name.endswith(".weight") for suffix in _BESIDE_COMPRESSED}


def unsupported(name: str) -> CheckpointError:
    """The error for a format, or a variant of one, that ATOM does not read."""
    return CheckpointError(
        f"ATOM does not support the weight format {name}. It reads unquantized weights, GGUF, AWQ, GPTQ, AutoRound, "
        "FP8, MXFP8, MXFP4, NVFP4, and compressed-tensors' INT4 and INT8. "
        "Use the model in one of those, or make one from its unquantized checkpoint with `atom quantize`."
    )
