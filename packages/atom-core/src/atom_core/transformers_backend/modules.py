"""Puts ATOM's kernels under the linear layers, norms and experts of a model that transformers has loaded."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import SILU, Expert, Mlp
from atom_core.layers.context import Context
from atom_core.transformers_backend.replayed import Replayed

Forward = Callable[[Tensor], Tensor]
Forwards = dict[nn.Module, Callable[..., Any]]
MakeMatrix = Callable[[Matrix, int], Matrix]
"""From a matrix, and the fewest bits that quantizing may leave it, to what the kernels compute from."""

# A layer with so few outputs is a router or a gate, whose rounding would cost much and save nothing.
_MIN_QUANTIZED_OUTPUTS = 513


class ModuleSwaps:
    """ATOM's forward passes for the modules that it recognizes. Any other stays torch's.

    Each module keeps its parameters, which other modules may read.
    """

    def __init__(self, model: Any, context: Context, make_matrix: MakeMatrix) -> None:
        from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

        self.matrices: dict[nn.Module, Matrix] = {}
        self.linear_layers: Forwards = {}
        self.output_layer: Forwards = {}
        self.norms: Forwards = {}
        self.mlps: Forwards = {}
        self.experts: Forwards = {}
        head = model.get_output_embeddings()
        for module, weight, min_bits in linear_weights(model):
            matrix = self.matrices[module] = make_matrix(Matrix(weight.contiguous(), module.bias), min_bits)
            if module is head:
                self.output_layer[module] = _logits(context, matrix)
            else:
                self.linear_layers[module] = _linear(context, matrix)
        for module in model.modules():
            if has_code_of(module, LlamaRMSNorm) and module.weight.ndim == 1:
                self.norms[module] = _rms_norm(context, module.weight, module.variance_epsilon)
            elif has_code_of(module, LlamaMLP) and _is_silu(module.act_fn):
                parts = (module.gate_proj, module.up_proj, module.down_proj)
                if all(map(is_linear, parts)):
                    self.mlps[module] = _gated_mlp(context, Mlp(Expert(*(self.matrices[part] for part in parts))))
            elif are_plain_experts(module):
                self.experts[module] = _moe(context, module, make_matrix)


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer. A subclass may do more."""
    from transformers.pytorch_utils import Conv1D

    return type(module) in (nn.Linear, Conv1D)


def linear_weights(model: Any) -> Iterator[tuple[Any, Tensor, int]]:
    """Each linear layer, a view [outputs, inputs] of its weight, and the fewest bits that quantizing leaves it."""
    head = model.get_output_embeddings()
    for module in filter(is_linear, model.modules()):
        weight = module.weight if type(module) is nn.Linear else module.weight.T
        min_bits = 8 if module is head else 4 if len(weight) >= _MIN_QUANTIZED_OUTPUTS else 16
        yield module, weight, min_bits


def has_code_of(module: nn.Module, example: Any) -> bool:
    """transformers gives each family its own copy of a layer, so only their code tells that two are the same."""
    own, other = (inspect.unwrap(kind.forward).__code__ for kind in (type(module), example))
    return (own.co_code, own.co_names, own.co_consts) == (other.co_code, other.co_names, other.co_consts)


def _is_silu(activation: nn.Module) -> bool:
    from transformers.activations import ACT2FN

    return isinstance(activation, type(ACT2FN["silu"]) | nn.SiLU)


def _by_row(context: Context, width: int, op: Callable[[Tensor, Tensor], None]) -> Forward:
    """`op(out, x)` on the last axis of a tensor of any shape."""
    return partial(Replayed(context, width), op)


def _linear(context: Context, matrix: Matrix) -> Forward:
    return _by_row(context, len(matrix.weight), lambda out, x: context.kernels.linear(out, x, [matrix]))


def _rms_norm(context: Context, weight: Tensor, epsilon: float) -> Forward:
    def normalize(out: Tensor, x: Tensor) -> None:
        context.kernels.rms_norm(out, x, weight, epsilon)

    return _by_row(context, len(weight), normalize)


def _gated_mlp(context: Context, mlp: Mlp) -> Forward:
    def run(out: Tensor, x: Tensor) -> None:
        context.kernels.gated_mlp(out, x, mlp, context.buffers.gate_up(len(x), 2 * len(mlp.matrices.gate.weight)))

    return _by_row(context, len(mlp.matrices.down.weight), run)


def _logits(context: Context, matrix: Matrix) -> Forward:
    def forward(hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(*hidden.shape[:-1], len(matrix.weight), dtype=torch.float32)
        context.kernels.linear(logits.flatten(0, -2), hidden.flatten(0, -2).contiguous(), [matrix])
        # A model may go on to a soft cap, which would hide an overflow.
        return logits.nan_to_num_(torch.nan, torch.nan, torch.nan)

    return forward


def are_plain_experts(module: Any) -> bool:
    """Whether this is transformers' stack of SwiGLU experts, in its usual layout."""
    from transformers.integrations import moe

    usual = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    return (
        all(getattr(module, name, None) is value for name, value in usual.items())
        and not getattr(module, "has_post_expert_norm", False)
        and type(module)._apply_gate is moe._default_apply_gate
        and _is_silu(module.act_fn)
    )


def _moe(context: Context, module: Any, make_matrix: MakeMatrix) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    experts = [
        Expert(*(make_matrix(Matrix(weight), 4) for weight in (*gate_up.chunk(2), down)))
        for gate_up, down in zip(module.gate_up_proj, module.down_proj, strict=True)
    ]
    table = context.kernels.expert_table(experts, torch.arange(len(experts), dtype=torch.int32), SILU)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.contiguous()
        out = torch.empty_like(x)
        context.kernels.moe(out, x, top_k_index.int().contiguous(), top_k_weights.float().contiguous(), table, SILU)
        return out

    return forward
