"""Which of a checkpoint's tensors are rounded when ATOM quantizes it, in which parts, and to how many bits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from atom_core.checkpoint.experts import ExpertLayout, are_transposed
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import GROUP
from atom_core.layers.linear import Linear
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.experts import Experts
from atom_core.models.base.language_model import LanguageModel

HEAD = "lm_head.weight"
EMBEDDINGS = "model.embed_tokens.weight"
_SCALE_BYTES = 2


class Recipe(NamedTuple):
    """How one tensor is rounded. Its rows affect each other, so it is cut into the matrices that the kernels get."""

    bits: int
    parts: Sequence[slice] = (slice(None),)
    """The rows of each matrix, within one expert if the tensor is a stack."""
    is_transposed: bool = False
    """Whether it is stored with its inputs first."""

    def outputs_first(self, stored: Tensor) -> Tensor:
        """A view [..., out_features, in_features]."""
        return stored.mT if self.is_transposed else stored

    def matrices(self, tensor: Tensor) -> Iterator[Tensor]:
        """Views of a tensor that has its outputs first, or of its codes or scales."""
        return (one[rows] for one in (tensor if tensor.ndim == 3 else [tensor]) for rows in self.parts)

    def in_features(self, stored: StoredTensor) -> int:
        return stored.shape[-2 if self.is_transposed else -1]


def recipes_for(model: LanguageModel, tensors: Mapping[str, StoredTensor], bits: int) -> dict[str, Recipe]:
    """Both mappings go by the model's own names. A head that is tied to plain embeddings is listed too."""
    plain = {name for name, tensor in tensors.items() if tensor.dtype in FLOAT_DTYPES}
    is_tied = model.context.task == "generate" and not any(name.startswith("lm_head.") for name in tensors)
    if is_tied and EMBEDDINGS in plain:
        plain.add(HEAD)
    modules = dict(model.named_modules())
    recipes = {}
    for name in sorted(plain):
        owner = modules[owner_of(name, modules)]
        if isinstance(owner, Linear) and owner.min_bits <= 8 and name.endswith(".weight"):
            parts = [slice(rows.start, rows.stop) for rows in owner.row_ranges]
            recipes[name] = Recipe(max(bits, owner.min_bits), parts)
        elif isinstance(owner, GatedMLP) and name.endswith(".gate_up_proj.weight"):
            recipes[name] = Recipe(bits, gate_and_up(owner.down_proj.in_features))
        elif isinstance(owner, Experts) and name.endswith((".weight", "_proj")):
            recipes[name] = _of_experts(owner.layout, name, tensors, bits)
    return recipes


def _of_experts(layout: ExpertLayout, name: str, tensors: Mapping[str, StoredTensor], bits: int) -> Recipe:
    is_transposed = len(tensors[name].shape) == 3 and are_transposed(tensors, name.rpartition(".")[0], layout)
    if ".gate_up_proj" not in name:
        return Recipe(bits, is_transposed=is_transposed)
    alternate_rows = [slice(0, None, 2), slice(1, None, 2)]
    return Recipe(bits, alternate_rows if layout.gpt_oss else gate_and_up(layout.intermediate_size), is_transposed)


def gate_and_up(size: int) -> list[slice]:
    """The parts of a fused projection of twice this many rows."""
    return [slice(size), slice(size, None)]


def owner_of(name: str, modules: Mapping[str, object]) -> str:
    """The path of the innermost module that a tensor's name starts with."""
    while name not in modules:
        name = name.rpartition(".")[0]
    return name


def rounded_bytes(shape: tuple[int, ...], bits: int) -> int:
    """The size of a weight once it is rounded."""
    return math.prod(shape[:-1]) * math.ceil(shape[-1] / GROUP) * (GROUP * bits // 8 + _SCALE_BYTES)
