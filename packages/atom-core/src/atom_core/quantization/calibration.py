"""Runs a model on a text, and rounds each matrix for the inputs that it meets there.

The whole text is one step. So a matmul sees all its inputs at once, and only one layer's statistics exist at a time.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.progress import Progress
from atom_core.quantization.feedback import ErrorFeedback
from atom_core.quantization.rounded import EMBEDDINGS, HEAD, Recipe
from atom_core.quantization.rounder import Rounded, Rounder, fingerprint
from atom_core.quantization.source import Source
from atom_core.quantization.text import Text
from atom_core.settings import Settings
from atom_core.standalone.pages import PagePool, page_size_for

_WINDOW_TOKENS = 512


@torch.inference_mode()
def calibrate(source: Source, chosen: Mapping[str, Recipe], text: Text, rounder: Rounder, progress: Progress) -> int:
    """Gives the `rounder` those of the `chosen` matrices that the text reaches. Returns how many tokens it ran."""
    if Settings.from_environment().quantize:
        raise UnsupportedError("Calibration runs the unquantized model. Unset ATOM_QUANTIZE.")
    windows = text.windows(min(_WINDOW_TOKENS, source.model.max_length or _WINDOW_TOKENS))
    num_tokens = sum(map(len, windows))
    if (largest := max(map(max, windows))) >= source.model.vocab_size:
        raise ValueError(f"The tokenizer gives the token {largest}, and the model has only {source.model.vocab_size}.")
    recipes = [(source.tensors[name], recipe) for name, recipe in chosen.items() if name not in (HEAD, EMBEDDINGS)]
    views = source.read([tensor for tensor, _ in recipes], "Reading", progress)
    wanted = {
        fingerprint(matrix): rounder.encoding_for(recipe.bits)
        for (_, values), (_, recipe) in zip(views, recipes, strict=True)
        for matrix in recipe.matrices(recipe.outputs_first(values))
    }
    model = Backbone(images=False, max_tokens=num_tokens).build(source.config, source.model.context.dtype)
    with progress.bar("Calibrating", len(wanted)) as advance:
        _InputWatch(model.kernels, wanted, rounder, advance)
        plan_load(model, source.folder, source.stored).bind(model.context.device)
        unit = page_size_for(model)
        pool = PagePool(model, pages=len(windows), page_size=math.ceil(_WINDOW_TOKENS / unit) * unit)
        pool.run([Chunk(window, 0, [page]) for page, window in enumerate(windows)])
        advance(len(wanted))
    return num_tokens


class _InputWatch:
    """Takes over `kernels` before any weight is bound. It removes each matrix from `wanted` once it has rounded it."""

    def __init__(
        self, kernels: Kernels, wanted: dict[bytes, Encoding], rounder: Rounder, advance: Callable[[int], None]
    ) -> None:
        self._kernels = kernels
        self._wanted = wanted
        self._rounder = rounder
        self._advance = advance
        self._experts: dict[int, Sequence[Expert]] = {}
        self._plain_linear = kernels.linear
        self._plain_moe = kernels.moe
        self._plain_expert_table = kernels.expert_table
        vars(kernels).update(
            linear=self._linear,
            moe=self._moe,
            expert_table=self._expert_table,
            # A fused op would hide the inputs of its second matmul.
            gated_mlp=partial(Kernels.gated_mlp, kernels),
            moe_with_shared=partial(Kernels.moe_with_shared, kernels),
            holding_threads=contextlib.nullcontext,  # torch needs them too
        )

    def _linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        self._round(matrices, x)
        self._plain_linear(out, x, matrices)

    def _expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        table = self._plain_expert_table(experts, expert_map, activation)
        self._experts[id(table)] = experts
        return table

    def _moe(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        for index in topk_ids.unique().tolist():
            expert = self._experts[id(experts)][index]
            tokens, choices = torch.where(topk_ids == index)
            inputs = x[tokens]
            gate_up = x.new_empty(len(tokens), 2 * len(expert.gate.weight))
            self._plain_linear(gate_up, inputs, [expert.gate, expert.up])
            gate, up = gate_up.chunk(2, dim=1)
            self._kernels.gated_activation(gate, gate, up, activation)
            # An expert's error reaches a token in proportion to its weight there.
            weights = topk_weights[tokens, choices, None].to(x.dtype)
            self._round([expert.gate, expert.up], inputs * weights)
            self._round([expert.down], gate * weights)
        self._plain_moe(out, x, topk_ids, topk_weights, experts, activation, shared)

    def _round(self, matrices: Sequence[Matrix], x: Tensor) -> None:
        weights = {key: matrix.weight for matrix in matrices if (key := fingerprint(matrix.weight)) in self._wanted}
        if not weights:
            return
        by_column = x.T.contiguous()
        gram = torch.empty(len(by_column), len(by_column), dtype=torch.float32)
        self._plain_linear(gram, by_column, [Matrix(by_column)])
        if not gram.trace().isfinite():
            raise FloatingPointError("The model's activations on the calibration text are not finite.")
        if gram.trace() == 0:  # such inputs tell nothing
            return
        feedback = ErrorFeedback(gram, len(x))
        for key, weight in weights.items():
            encoding = self._wanted.pop(key)
            rounded = self._rounder.calibrated[key] = Rounded.empty(weight.shape, encoding, self._rounder.scale_dtype)
            feedback.round(self._kernels, rounded, weight, encoding)
            self._advance(1)
