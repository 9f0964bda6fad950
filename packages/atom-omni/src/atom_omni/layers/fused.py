"""Norms, modulation, RoPE and gated activations in one pass each, where torch makes several and widens every one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.kernels.moe import Activation
from atom_omni import activations
from atom_omni.kernels import dense_rows, kernels_on, replace_forward

_OMNI = "vllm_omni.diffusion"
_KLEIN = f"{_OMNI}.models.flux2_klein.flux2_klein_transformer"
_LARGEST_HALF = torch.finfo(torch.float16).max


def adopt(root: nn.Module) -> None:
    """By exact class, since a subclass may compute something else."""
    for module in root.modules():
        if forward := _FORWARDS.get(f"{type(module).__module__}.{type(module).__name__}"):
            replace_forward(module, forward)


def _as_is(module: nn.Module, *args: Any) -> Any:
    """For the forms of a layer that no kernel takes."""
    return type(module).forward(module, *args)


def _as_heads(x: Tensor) -> Tensor:
    """As [tokens, heads, width]. It does not copy one part of a fused projection."""
    return dense_rows(x.flatten(0, -3) if x.ndim > 3 else x.reshape(-1, 1, x.shape[-1]))


def _rms_norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is not None:
        return _as_is(norm, x, residual)
    epsilon = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    has_more = getattr(norm, "bias", None) is not None or getattr(norm, "variance_size_override", None)
    weight = norm.weight
    if has_more or epsilon is None or weight is None or weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
        return _as_is(norm, x)
    out = activations.new_empty(x, x.shape)
    kernels_on(x.device).rms_norm(_as_heads(out), _as_heads(x), weight, epsilon)
    return out


def _modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> Tensor:
    """LayerNorm of x [batch, tokens, width], times 1 + scale, plus the shift. Those are [batch, width]."""
    out = activations.new_empty(x, x.shape)
    for i in range(len(x)):
        kernels_on(x.device).layer_norm(out[i], dense_rows(x[i]), 1 + scale[i].float(), dense_rows(shift[i]), epsilon)
    return out


def _ada_layer_norm(norm: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
    is_per_image = x.ndim == 3 and scale.shape == shift.shape == (len(x), 1, x.shape[-1])
    if norm.elementwise_affine or not is_per_image or not x.dtype == scale.dtype == shift.dtype:
        return _as_is(norm, x, scale, shift)
    return _modulated_norm(x, scale[:, 0], shift[:, 0], norm.eps)


def _ada_layer_norm_zero(norm: Any, x: Tensor, emb: Tensor) -> tuple[Tensor, ...]:
    """Also gives the gate, and any terms for the block's second half."""
    shift, scale, *others = norm.linear(norm.silu(emb)).expand(len(x), -1).split(x.shape[-1], dim=1)
    return (_modulated_norm(x, scale, shift, norm.norm.eps), *others)


Modulation = tuple[Tensor, Tensor, Tensor]
"""FLUX.2's shift, scale and gate, each [batch, 1, width]."""


def _flux2_input(norm: nn.LayerNorm, x: Tensor, modulation: Modulation) -> Tensor:
    shift, scale, _ = (term[:, 0].expand(len(x), -1) for term in modulation)
    return _modulated_norm(x, scale, shift, norm.eps)


def _flux2_sum(x: Tensor, update: Tensor, modulation: Modulation) -> Tensor:
    return torch.addcmul(x, modulation[2], update, out=activations.new_empty(x, x.shape))


def _within_half(x: Tensor) -> Tensor:
    return x.clamp_(-_LARGEST_HALF, _LARGEST_HALF) if x.dtype == torch.float16 else x


def _flux2_single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod_params: Modulation,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    if encoder_hidden_states is not None or options.get("split_hidden_states"):
        arguments = (hidden_states, encoder_hidden_states, temb_mod_params, image_rotary_emb, joint_attention_kwargs)
        return type(block).forward(block, *arguments, **options)
    normed = _flux2_input(block.norm, hidden_states, temb_mod_params)
    update = block.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    return _within_half(_flux2_sum(hidden_states, update, temb_mod_params))


def _flux2_double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_params_img: tuple[Modulation, Modulation],
    temb_mod_params_txt: tuple[Modulation, Modulation],
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    def finish(x: Tensor, attended: Tensor, norm: Any, mlp: Any, modulations: tuple[Modulation, Modulation]) -> Tensor:
        x = _flux2_sum(x, attended, modulations[0])
        return _flux2_sum(x, mlp(_flux2_input(norm, x, modulations[1])), modulations[1])

    image, text = block.attn(
        hidden_states=_flux2_input(block.norm1, hidden_states, temb_mod_params_img[0]),
        encoder_hidden_states=_flux2_input(block.norm1_context, encoder_hidden_states, temb_mod_params_txt[0]),
        image_rotary_emb=image_rotary_emb,
        **joint_attention_kwargs or {},
    )
    return (
        _within_half(finish(encoder_hidden_states, text, block.norm2_context, block.ff_context, temb_mod_params_txt)),
        finish(hidden_states, image, block.norm2, block.ff, temb_mod_params_img),
    )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [batch, tokens, heads, width], and the others [tokens, pairs]."""
    out = activations.new_empty(x, x.shape).copy_(x)
    cos_sin = torch.stack([cos, sin], dim=1).float()
    for heads in out:
        kernels_on(x.device).rope(heads, cos_sin, interleaved)
    return out


def _rope(rope: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    cosines, sines = rope._prepare_half_head_dim_cos_sin(cos, sin)
    if x.ndim != 4 or cosines.shape[:-1] != x.shape[1:2] or cos.dtype != x.dtype:
        return _as_is(rope, x, cos, sin)
    return _rotated(x, cosines, sines, rope.interleaved)


def _wan_rope(rope: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if x.ndim != 4 or cos.shape != (1, x.shape[1], 1, x.shape[-1] // 2):
        return _as_is(rope, x, cos, sin)
    return _rotated(x, cos[0, :, 0], sin[0, :, 0], interleaved=True)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = activations.new_empty(gate, gate.shape)
    kernels_on(gate.device).gated_activation(_as_heads(out), _as_heads(gate), _as_heads(up), Activation())
    return out


def _silu_and_mul(module: nn.Module, x: Tensor) -> Tensor:
    return _swiglu(*x.chunk(2, dim=-1))


def _gated_mlp(mlp: Any, x: Tensor) -> Any:
    if mlp.config.hidden_act != "silu":
        return _as_is(mlp, x)
    return mlp.down_proj(_swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _geglu(module: Any, hidden_states: Tensor) -> Tensor:
    projected: Tensor = module.proj(hidden_states)
    up, gate = projected.view(-1, projected.shape[-1]).chunk(2, dim=-1)
    kernels = kernels_on(projected.device)
    kernels.gelu(gate)
    kernels.multiply(up, gate)
    return projected[..., : up.shape[-1]]


_FORWARDS: dict[str, Callable[..., Any]] = {
    "torch.nn.modules.normalization.RMSNorm": _rms_norm,
    "vllm.model_executor.layers.layernorm.RMSNorm": _rms_norm,
    "vllm.model_executor.layers.activation.SiluAndMul": _silu_and_mul,
    f"{_OMNI}.layers.norm.RMSNorm": _rms_norm,
    f"{_OMNI}.layers.adalayernorm.AdaLayerNorm": _ada_layer_norm,
    f"{_OMNI}.layers.adalayernorm.AdaLayerNormZero": _ada_layer_norm_zero,
    f"{_OMNI}.layers.adalayernorm.AdaLayerNormZeroSingle": _ada_layer_norm_zero,
    f"{_OMNI}.layers.rope.RotaryEmbedding": _rope,
    f"{_OMNI}.layers.rope.RotaryEmbeddingWan": _wan_rope,
    f"{_OMNI}.layers.activation.SiluAndMul": _silu_and_mul,
    f"{_OMNI}.models.flux2.flux2_transformer.Flux2SwiGLU": _silu_and_mul,
    f"{_KLEIN}.Flux2SwiGLU": _silu_and_mul,
    f"{_KLEIN}.Flux2SingleTransformerBlock": _flux2_single_block,
    f"{_KLEIN}.Flux2TransformerBlock": _flux2_double_block,
    "diffusers.models.normalization.RMSNorm": _rms_norm,
    "diffusers.models.activations.GEGLU": _geglu,
    "diffusers.models.transformers.transformer_flux2.Flux2SwiGLU": _silu_and_mul,
    "transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm": _rms_norm,
    "transformers.models.qwen3.modeling_qwen3.Qwen3MLP": _gated_mlp,
    "transformers.models.t5.modeling_t5.T5LayerNorm": _rms_norm,
    "transformers.models.umt5.modeling_umt5.UMT5LayerNorm": _rms_norm,
}
