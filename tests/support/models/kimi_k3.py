"""A tiny Kimi-K3, which transformers lacks: its Kimi Linear, with K3's additions in plain torch.

The additions follow what vLLM's and SGLang's own models compute.
"""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from tests.support.models import checkpoints

_SIZE = checkpoints.COMMON["hidden_size"]
_EPSILON = checkpoints.COMMON["rms_norm_eps"]
_LATENT_SIZE = 48
_LAYERS_PER_BLOCK = 2
_GATE_CAP = 0.8
_UP_CAP = 1.5
_MIN_LOG_DECAY = -3.0


def _linear(in_features, out_features):
    linear = nn.Linear(in_features, out_features, bias=False)
    linear.weight.data.normal_(0, 0.12)
    return linear


def _norm(size):
    norm = nn.RMSNorm(size, _EPSILON)
    norm.weight.data.uniform_(0.5, 1.5)
    return norm


class _Mlp(nn.Module):
    def __init__(self, size, intermediate_size):
        super().__init__()
        self.gate_proj = _linear(size, intermediate_size)
        self.up_proj = _linear(size, intermediate_size)
        self.down_proj = _linear(intermediate_size, size)

    def forward(self, x):
        gate = self.gate_proj(x)
        up = _UP_CAP * torch.tanh(self.up_proj(x) / _UP_CAP)
        return self.down_proj(_GATE_CAP * torch.tanh(gate / _GATE_CAP) * gate.sigmoid() * up)


class _Moe(nn.Module):
    def __init__(self, router, intermediate_size):
        super().__init__()
        self.gate = router
        self.experts = nn.ModuleList(_Mlp(_LATENT_SIZE, intermediate_size) for _ in range(router.num_experts))
        self.shared_experts = _Mlp(_SIZE, intermediate_size)
        self.routed_expert_down_proj = _linear(_SIZE, _LATENT_SIZE)
        self.routed_expert_norm = _norm(_LATENT_SIZE)
        self.routed_expert_up_proj = _linear(_LATENT_SIZE, _SIZE)

    def forward(self, x):
        _, weights, ids = self.gate(x)
        latent = self.routed_expert_down_proj(x[0])
        by_expert = torch.stack([expert(latent) for expert in self.experts], dim=1)
        routed = (by_expert.take_along_dim(ids[..., None], dim=1) * weights[..., None]).sum(1)
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)) + self.shared_experts(x)


def _blend(blocks, norm, proj):
    stacked = torch.stack(blocks)
    return (proj(norm(stacked)).softmax(0) * stacked).sum(0)


def _bound_decay(gate):
    def forward(x):
        steps = (gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias).unflatten(-1, (gate.num_heads, -1))
        return _MIN_LOG_DECAY * torch.sigmoid(gate.A_log.exp() * steps)

    gate.forward = forward


def _change_layer(layer, index, blocks):
    """`blocks` is one list for the whole model."""
    attention = layer.self_attn
    attention.g_proj = _linear(_SIZE, attention.o_proj.in_features)
    is_linear = layer.block_type == "linear_attention"
    if is_linear:
        _bound_decay(attention.forget_gate)
        attention.g_a_proj = nn.Identity()
        del attention.g_b_proj
        vars(attention)["g_b_proj"] = attention.g_proj
    is_sparse = hasattr(layer.mlp, "gate")
    layer.mlp = _Moe(layer.mlp.gate, 40) if is_sparse else _Mlp(_SIZE, layer.mlp.intermediate_size)
    for half in ("self_attention", "mlp"):
        layer.add_module(f"{half}_res_norm", _norm(_SIZE))
        layer.add_module(f"{half}_res_proj", _linear(_SIZE, 1))

    def attend(x, **arguments):
        if is_linear:
            return attention(hidden_states=x, **arguments)
        with attention.o_proj.register_forward_pre_hook(lambda _, heads: heads[0] * attention.g_proj(x).sigmoid()):
            return attention(hidden_states=x, **arguments)[0]

    def forward(hidden_states, **arguments):
        if index == 0:
            blocks[:] = [hidden_states]
        blended = _blend(blocks, layer.self_attention_res_norm, layer.self_attention_res_proj)
        attention_out = attend(layer.input_layernorm(blended), **arguments)
        blocks.append(attention_out + (blocks.pop() if index % _LAYERS_PER_BLOCK else 0))
        blended = _blend(blocks, layer.mlp_res_norm, layer.mlp_res_proj)
        blocks.append(blocks.pop() + layer.mlp(layer.post_attention_layernorm(blended)))
        return blocks[-1]

    layer.forward = forward


def random_model():
    model = checkpoints.random_model("kimi-linear")
    # The arguments for a cache differ between versions of transformers.
    model.config.use_cache = model.generation_config.use_cache = False
    stack = model.model
    blocks = []
    for index, layer in enumerate(stack.layers):
        _change_layer(layer, index, blocks)
    stack.output_attn_res_norm = _norm(_SIZE)
    stack.output_attn_res_proj = _linear(_SIZE, 1)
    stack.norm.register_forward_pre_hook(
        lambda *_: _blend(blocks, stack.output_attn_res_norm, stack.output_attn_res_proj)
    )
    return model


def _as_released(name, tensor):
    name = f"language_model.{name}".replace(".forget_gate.", ".")
    if ".mlp." in name and ".layers.0." not in name:
        name = name.replace(".mlp.", ".block_sparse_moe.")
    if ".experts." in name:
        name = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
    if name.endswith("A_log"):
        return {name: functional.pad(tensor.flatten(), (0, 8))}
    if ".conv1d." in name:
        return {
            name.replace("conv1d", f"{part}_conv1d"): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)
        }
    return {name: tensor}


def save(folder):
    tensors = {
        "vision_tower.encoder.final_layernorm.weight": torch.ones(3),
        "mm_projector.proj.0.weight": torch.ones(3),
    }
    for name, tensor in random_model().state_dict().items():
        tensors |= {key: value.clone() for key, value in _as_released(name, tensor).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")

    linear = checkpoints.KIMI_LINEAR
    kept = ("num_hidden_layers", "num_key_value_heads", "moe_intermediate_size", "first_k_dense_replace")
    text = {
        **checkpoints.COMMON,
        **{key: linear[key] for key in linear if key in kept or key.endswith(("_rank", "_head_dim", "_factor"))},
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "linear_attn_config": linear["linear_attn_config"]
        | {"gate_lower_bound": _MIN_LOG_DECAY, "use_full_rank_gate": True},
        "num_experts": linear["num_local_experts"],
        "num_experts_per_token": linear["num_experts_per_tok"],
        "num_shared_experts": 1,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "hidden_act": "situ",
        "activation_situ_beta": _GATE_CAP,
        "activation_situ_linear_beta": _UP_CAP,
        "attn_res_block_size": _LAYERS_PER_BLOCK,
        "routed_expert_hidden_size": _LATENT_SIZE,
        "latent_moe_use_norm": True,
    }
    whole = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(whole | {"text_config": text}))
