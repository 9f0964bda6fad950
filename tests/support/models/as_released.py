"""Tiny checkpoints in the layouts of released ones, which are all that llama.cpp's converter reads."""

import json
import re
import shutil

import torch

from tests.support.models import checkpoints, gguf_files, quantization


def save_pair(name, root):
    """Returns the folder to convert, and one with the same model for transformers."""
    model = gguf_files.sized_model(name)
    stored = _MXFP4_EXPERTS[name](model) if name in _MXFP4_EXPERTS else None
    model.save_pretrained(root / "saved")
    folder = shutil.copytree(root / "saved", root / "released")
    if name in _CHANGES:
        _CHANGES[name](folder, model.config, stored)
    if name.startswith("gemma"):  # the converter counts the tokens, to drop the embeddings that pad them
        tokens = {"model": {"vocab": list(range(model.get_input_embeddings().num_embeddings))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))
    return folder, root / "saved"


def _gpt_oss_experts(model):
    stored = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj"):
            stored[f"{name}_blocks"], stored[f"{name}_scales"], values = quantization.random_mxfp4(*weight.mT.shape)
            weight.copy_(values)
    return stored


def _gpt_oss(folder, config, experts):
    def change(tensors):
        tensors |= experts
        for name in [name for name in tensors if name.endswith("_proj")]:
            del tensors[name]

    checkpoints.edit_tensors(folder, change)
    checkpoints.edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def _deepseek_v4_experts(model):
    stored = {}
    for layer, block in enumerate(model.model.layers):
        gate, up = block.mlp.experts.gate_up_proj.data.chunk(2, dim=1)
        for number, stack in enumerate((gate, block.mlp.experts.down_proj.data, up), start=1):
            blocks, scales, values = quantization.random_mxfp4(*stack.shape)
            stack.copy_(values.mT)
            for expert in range(len(stack)):
                module = f"layers.{layer}.ffn.experts.{expert}.w{number}"
                stored |= {f"{module}.weight": blocks[expert].flatten(1), f"{module}.scale": scales[expert]}
    return {name: tensor.clone() for name, tensor in stored.items()}


def _deepseek_v4(folder, config, experts):
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head", r"\.attn\.norm": ".attn.kv_norm"}
    checkpoints.edit_tensors(folder, lambda tensors: (_rename(tensors, renames), tensors.update(experts)))
    yarn = config.rope_parameters["compress"]
    checkpoints.edit_config(
        folder,
        ["rope_parameters"],
        rope_scaling={"type": "yarn", **{key: yarn[key] for key in ("factor", "original_max_position_embeddings")}},
        compress_ratios=[config.compress_rates.get(kind, 0) for kind in config.layer_types],
        num_hash_layers=1,
    )


def _minimax_m3(folder, config, experts):
    def change(tensors):
        for name in [name for name in tensors if "gate_up_proj" in name]:
            halves = tensors.pop(name).chunk(2, dim=-2)
            tensors |= {name.replace("gate_up", half): rows for half, rows in zip(("gate", "up"), halves, strict=True)}
        for name in [name for name in tensors if ".experts." in name]:
            stem, _, projection = name.rpartition(".")
            number = {"gate_proj": 1, "down_proj": 2, "up_proj": 3}[projection]
            tensors |= {f"{stem}.{expert}.w{number}.weight": one for expert, one in enumerate(tensors.pop(name))}
        renames = {r"gate\.e_score": "e_score", r"mlp(?=\.(experts|gate\.|shared|e_score))": "block_sparse_moe"}
        _rename(tensors, renames | {r"indexer\.": "index_"})
        tensors |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}

    checkpoints.edit_tensors(folder, change)
    sparse = {
        "sparse_attention_freq": [int(kind != "full_attention") for kind in config.layer_types],
        "sparse_num_index_heads": config.index_n_heads,
        "sparse_index_dim": config.index_head_dim,
        "sparse_topk_blocks": config.index_topk_blocks,
        "sparse_block_size": config.index_block_size,
        "sparse_local_block": config.index_local_blocks,
    }
    checkpoints.edit_config(
        folder,
        architectures=["MiniMaxM3SparseForCausalLM"],
        sparse_attention_config=sparse,
        moe_layer_freq=[int(kind == "sparse") for kind in config.mlp_layer_types],
        n_shared_experts=1,
        scoring_func="sigmoid",
    )


def _kimi_k25(folder, config, experts):
    checkpoints.edit_tensors(folder, lambda tensors: _rename(tensors, {r"model\.blocks": "model.layers"}))
    checkpoints.edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])


def _rename(tensors, renames):
    for old, new in renames.items():
        for name in list(tensors):
            tensors[re.sub(old, new, name)] = tensors.pop(name)


_MXFP4_EXPERTS = {"gpt-oss": _gpt_oss_experts, "deepseek-v4": _deepseek_v4_experts}
_CHANGES = {
    "gpt-oss": _gpt_oss,
    "deepseek-v4": _deepseek_v4,
    "minimax-m3": _minimax_m3,
    "minimax-m2": lambda folder, *_: checkpoints.edit_config(folder, rotary_dim=8),
    "kimi-k2.5": _kimi_k25,
}
