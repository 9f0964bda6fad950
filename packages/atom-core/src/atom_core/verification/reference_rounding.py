"""Rounds the reference's weights as ATOM_QUANTIZE rounds ATOM's."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.kernels.encodings import encoding_spec
from atom_core.kernels.matrix import GROUP
from atom_core.layers.context import Context
from atom_core.quantization.rounded import HEAD, Recipe, gate_and_up, recipes_for
from atom_core.transformers_backend.modules import are_plain_experts, linear_weights
from atom_core.verification.reference_weights import unpack

_SMALLEST_SCALE = 2.0**-24  # of float16


class Rounding:
    """Rounds some weights before the reference loads them, and some after."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def round_stored(self, tensors: dict[str, Tensor]) -> None:
        """Under the checkpoint's names."""

    def round_loaded(self, model: Any) -> None:
        raise NotImplementedError

    def _rounded(self, stored: Tensor, recipe: Recipe) -> Tensor:
        """A float32 copy."""
        copy = stored.detach().to(torch.float32, copy=True)
        for matrix in recipe.matrices(recipe.outputs_first(copy)):
            matrix.copy_(self._rounded_matrix(matrix, recipe.bits))
        return copy

    def _rounded_matrix(self, weight: Tensor, bits: int) -> Tensor:
        kernels = self._context.kernels
        encoding = kernels.layout.encoding_for(bits)
        columns = weight.shape[1]
        rows = weight.to(self._context.device).contiguous()
        groups = pad(rows, (0, -columns % GROUP)).unflatten(1, (-1, GROUP))
        scales = rows.new_empty(groups.shape[:2], dtype=torch.float16)
        codes = rows.new_empty(len(rows), groups.shape[1] * GROUP * bits // 8, dtype=torch.uint8)
        kernels.quantize(codes, scales, rows, encoding)
        half = 2 ** (bits - 1)
        levels = rows.new_tensor(encoding_spec(encoding).levels or range(-half, half))
        rounded = levels[unpack(codes, bits).int()].view(groups.shape) * scales[..., None]
        # Rounding moves weights by about a third of a step. A whole step is a fault of the quantizer: the reference
        # then keeps the true weights, so that the fault shows as a difference.
        steps = groups.abs().amax(-1, keepdim=True) / half - levels.min() * _SMALLEST_SCALE
        is_sound = (rounded - groups).square().mean() <= steps.square().mean()
        return rounded.flatten(1)[:, :columns] if is_sound else weight


class TensorRounding(Rounding):
    """Which of a checkpoint's tensors ATOM quantizes on load, and to how many bits."""

    def __init__(self, folder: Path, context: Context, bits: int) -> None:
        super().__init__(context)
        model = Backbone(device=None, images=False, pools=context.task != "generate").build(
            Config.read(folder), torch.float32
        )
        tensors = plan_load(model, folder).tensors
        recipes = recipes_for(model, tensors, bits)
        # The head may be tied to the embeddings, which stay as they are. So it is rounded once it is loaded.
        self._head_recipe = recipes.pop(HEAD, None)
        self._recipes = {tensors[name].name: recipe for name, recipe in recipes.items()}

    def round_stored(self, tensors: dict[str, Tensor]) -> None:
        """All but the head, under the checkpoint's names."""
        for name, recipe in self._recipes.items():
            tensors[name] = self._rounded(tensors[name], recipe)

    def round_loaded(self, model: Any) -> None:
        head = model.get_output_embeddings()
        if head and self._head_recipe:
            head.weight = nn.Parameter(self._rounded(head.weight, self._head_recipe), requires_grad=False)


class ModuleRounding(Rounding):
    """On the Transformers back end ATOM quantizes the modules of a loaded model."""

    def __init__(self, context: Context, bits: int) -> None:
        super().__init__(context)
        self._bits = bits

    def round_loaded(self, model: Any) -> None:
        for module, weight, min_bits in linear_weights(model):
            if min_bits <= 8:
                rounded = self._rounded(weight, Recipe(max(self._bits, min_bits)))
                # A new parameter, since the old one may also be the embeddings. GPT-2's lies transposed.
                module.weight = nn.Parameter(rounded if type(module) is nn.Linear else rounded.T, requires_grad=False)
        for experts in filter(are_plain_experts, model.modules()):
            halves = gate_and_up(experts.down_proj.shape[-1])
            experts.gate_up_proj.data = self._rounded(experts.gate_up_proj, Recipe(self._bits, halves))
            experts.down_proj.data = self._rounded(experts.down_proj, Recipe(self._bits))
