"""A tiny random HunyuanImage-3, in the released layout. diffusers has no such model, so omni's own gives the shapes."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.omni_worker import worker
from tests.support.omni.pipelines import byte_tokenizer

SIDE = 32
_HIDDEN = 64
_WIDTH = 32
_EXPERTS = 4
_CONFIG_CODE = """from vllm_omni.diffusion.models.hunyuan_image3 import hunyuan_image3_transformer as omni


class Config(omni.HunyuanImage3Config):
    model_type = "hunyuan_image_3_moe"

    def __init__(self, **settings):
        super().__init__(**settings)
"""
_CONFIG = {
    "architectures": ["HunyuanImage3ForCausalMM"],
    "model_type": "hunyuan_image_3_moe",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "vocab_size": 384,
    "hidden_size": _HIDDEN,
    "intermediate_size": _WIDTH,
    "moe_intermediate_size": _WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_head_dim": 16,
    "num_experts": _EXPERTS,
    "moe_topk": 2,
    "use_mixed_mlp_moe": True,
    "use_qk_norm": True,
    "image_base_size": SIDE,
    "vae_downsample_factor": [4, 4],
    "patch_embed_hidden_dim": 32,
    "vae": {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 4,
        "block_out_channels": [32, 32, 32],
        "layers_per_block": 1,
        "ffactor_spatial": 4,
        "ffactor_temporal": 2,
        "sample_size": SIDE,
        "sample_tsize": 4,
        "scaling_factor": 1.0,
    },
    "vit": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_channels": 3,
        "num_patches": 4,
        "patch_size": 4,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    },
    "vit_processor": {"patch_size": 4, "max_num_patches": 4},
    "vit_aligner": {"projector_type": "mlp_gelu", "input_dim": 32, "n_embed": _HIDDEN, "depth": 2},
}


def _tokenizer():
    words = byte_tokenizer()
    marks = ["boi", "eoi", "img", "cfg", "timestep", "guidance", "joint_img_sep", f"img_size_{SIDE}"]
    marks += ["answer", "/answer", "recaption", "/recaption", "think", "/think"]
    marks += [f"img_ratio_{index}" for index in range(40)]
    words.add_special_tokens({"bos_token": "<|startoftext|>", "pad_token": "<pad>"})
    words.add_tokens([f"<{mark}>" for mark in marks], special_tokens=True)
    return words


def _shapes(folder):
    from vllm_omni.diffusion.models.hunyuan_image3.pipeline_hunyuan_image3 import HunyuanImage3Pipeline

    with worker(transformer=_CONFIG, model=str(folder)) as started:
        parameters = HunyuanImage3Pipeline(started.od_config).named_parameters()
        shapes = {name: weight.shape for name, weight in parameters if not re.match(r"model\..*\.mlp\.", name)}
    shapes["model.wte.weight"] = shapes.pop("model.embed_tokens.weight")
    shapes["model.ln_f.weight"] = shapes.pop("model.norm.weight")
    for name in [name for name in shapes if name.startswith("vision_model") and "qkv_proj" in name]:
        rows, *columns = shapes.pop(name)
        shapes |= {name.replace("qkv", part): (rows // 3, *columns) for part in "qkv"}
    for layer in range(_CONFIG["num_hidden_layers"]):
        block = f"model.layers.{layer}.mlp"
        shapes[f"{block}.gate.wg.weight"] = (_EXPERTS, _HIDDEN)
        for expert in ("shared_mlp", *(f"experts.{index}" for index in range(_EXPERTS))):
            shapes[f"{block}.{expert}.gate_and_up_proj.weight"] = (2 * _WIDTH, _HIDDEN)
            shapes[f"{block}.{expert}.down_proj.weight"] = (_HIDDEN, _WIDTH)
    return shapes


def _random(name, shape):
    values = torch.randn(shape)
    if len(shape) > 1:
        return values / values[0].numel() ** 0.5
    return values / 10 + name.endswith(".weight")


def save(folder):
    """Returns the tensors that it wrote."""
    folder.mkdir()
    (folder / "configuration.py").write_text(_CONFIG_CODE)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    transformers.GenerationConfig(flow_shift=3.0, drop_think=False, max_length=512).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    shapes = _shapes(folder)
    torch.manual_seed(0)
    tensors = {name: _random(name, shape).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors
