"""Which of a checkpoint's tensors are rounded when ATOM quantizes it, and to how many bits."""

import math
from collections.abc import Mapping

from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import GROUP
from atom_core.layers.linear import Linear
from atom_core.layers.moe.experts import Experts
from atom_core.models.base.language_model import LanguageModel

HEAD = "lm_head.weight"
_SCALE_BYTES = 2


def bits_by_tensor(model: LanguageModel, tensors: Mapping[str, StoredTensor], bits: int) -> dict[str, int]:
    """Both mappings go by the model's own names. A head that is tied to plain embeddings is listed too."""
    plain = {name for name, tensor in tensors.items() if tensor.dtype in FLOAT_DTYPES}
    is_tied = model.context.task == "generate" and not any(name.startswith("lm_head.") for name in tensors)
    if is_tied and "model.embed_tokens.weight" in plain:
        plain.add(HEAD)
    modules = dict(model.named_modules())
    rounded = {}
    for name in sorted(plain):
        owner = modules[owner_of(name, modules)]
        if isinstance(owner, Linear) and owner.min_bits <= 8 and name.endswith(".weight"):
            rounded[name] = max(bits, owner.min_bits)
        elif isinstance(owner, Experts) and name.endswith((".weight", "_proj")):
            rounded[name] = bits
    return rounded


def owner_of(name: str, modules: Mapping[str, object]) -> str:
    """The path of the innermost module that a tensor's name starts with."""
    while name not in modules:
        name = name.rpartition(".")[0]
    return name


def rounded_bytes(shape: tuple[int, ...], bits: int) -> int:
    """The size of a weight once it is rounded."""
    return math.prod(shape[:-1]) * math.ceil(shape[-1] / GROUP) * (GROUP * bits // 8 + _SCALE_BYTES)
