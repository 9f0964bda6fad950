"""A tiny Qwen3.5 in GGUF with its mmproj file, written by the gguf package in the way of llama.cpp's converter."""

import functools
import json
import re
import shutil

import gguf
import torch

from tests.support.models import checkpoints, gguf_files, images

FAMILIES = ["qwen3.5", "qwen3.5-moe", "qwen3-vl", "qwen3-vl-moe", "gemma3-with-vision"]
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_TEXT_NAMES = {
    "model.language_model.layers": "blk",
    "model.language_model.embed_tokens": "token_embd",
    "model.language_model.norm": "output_norm",
    "lm_head": "output",
    **_IN_LAYERS,
}
_VISION_NAMES = {
    "model.visual.blocks": "v.blk",
    "model.visual.patch_embed.proj": "v.patch_embd",
    "model.visual.pos_embed": "v.position_embd",
    "model.visual.merger.norm": "v.post_ln",
    "model.visual.merger.linear_fc1": "mm.0",
    "model.visual.merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def _renamed(name, names):
    for old, new in names.items():
        name = name.replace(old, new)
    return name


def vocabulary(name="qwen3.5"):
    """The tokens of `images.save`. Three words make way for a merge, since a list in GGUF cannot be empty."""
    words, marks, template = images.words_marks_and_template(name)
    words[10:13] = ["a", "b", "ab"]
    kinds = [gguf.TokenType.USER_DEFINED] * len(words) + [gguf.TokenType.CONTROL] * len(marks)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": words + marks,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.padding_token_id": checkpoints.VIDEO,
        "tokenizer.chat_template": template,
    }


def _as_stored(name, weight, config):
    """Value heads take turns among their key heads, and zero-centred norms have 1 added."""
    num_k_heads = config.linear_num_key_heads

    def tiled(rows):
        by_head = rows.unflatten(0, (num_k_heads, config.linear_num_value_heads // num_k_heads, -1))
        return by_head.transpose(0, 1).reshape(rows.shape)

    if re.search("attn_qkv|conv1d", name):
        fixed, values = weight.squeeze().tensor_split([2 * num_k_heads * config.linear_key_head_dim])
        return torch.cat([fixed, tiled(values)])
    if name.endswith("ssm_a"):
        return -tiled(weight).exp()
    if re.search("attn_gate|ssm_(alpha|beta|dt)", name):
        return tiled(weight)
    if "ssm_out" in name:
        return tiled(weight.T).T
    return weight + 1 if "norm" in name and "ssm" not in name else weight


def language_model(model):
    """The metadata and the tensors."""
    config = model.config.text_config
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    metadata = {"general.architecture": "qwen35", "general.name": "Tiny"} | vocabulary()
    weights = {_renamed(name, _TEXT_NAMES): one for name, one in model.state_dict().items() if "visual" not in name}
    tensors = {name: (_as_stored(name, one, config).contiguous().numpy(), "F32") for name, one in weights.items()}
    return metadata | {f"qwen35.{key}": value for key, value in keys.items()}, tensors


def mmproj(model):
    """The metadata and the tensors."""
    config = model.config.vision_config
    keys = {
        "block_count": config.depth,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_heads,
        "projection_dim": config.out_hidden_size,
        "patch_size": config.patch_size,
        "image_size": int(config.num_position_embeddings**0.5) * config.patch_size,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_min_pixels": 64,
    }
    metadata = {"general.architecture": "clip", "general.name": "Tiny", "clip.projector_type": "qwen3vl_merger"}
    weights = {_renamed(name, _VISION_NAMES): one for name, one in model.state_dict().items() if "visual" in name}
    weights["v.patch_embd.weight"], weights["v.patch_embd.weight.1"] = weights["v.patch_embd.weight"].unbind(2)
    tensors = {name: (one.contiguous().numpy(), "F32") for name, one in weights.items()}
    return metadata | {f"clip.vision.{key}": value for key, value in keys.items()}, tensors


def save(folder, **keys):
    """The model of `checkpoints.TINY`, with more metadata. Returns its file."""
    model = checkpoints.random_model("qwen3.5")
    metadata, tensors = language_model(model)
    gguf_files.write(folder / "mmproj-F32.gguf", *mmproj(model))
    return gguf_files.write(folder / "model.gguf", metadata | keys, tensors)


def converted(convert, tiny_folder, root, *mmproj_flags):
    """A tiny model and its mmproj from llama.cpp's converter, with the tests' vocabulary. Returns the model's file.

    `root` also gets the "checkpoint" that they were made from.
    """
    folder = checkpoints.copy(tiny_folder, root)
    normalization = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    crops = {"image_seq_length": checkpoints.GEMMA_IMAGE_TOKENS}
    tiles = {"size": {"longest_edge": 110}} if "smolvlm" in tiny_folder.name else {}
    (folder / "preprocessor_config.json").write_text(json.dumps(normalization | crops | tiles))
    checkpoints.edit_tensors(folder, functools.partial(_as_released, tiny_folder.name))
    if "gemma" in tiny_folder.name:  # the converter counts the tokens
        tokens = {"model": {"vocab": list(range(checkpoints.VOCABULARY + 4))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))
    mmproj_file = convert(_for_mmproj(folder, tiny_folder.name), root / "mmproj.gguf", "--mmproj", *mmproj_flags)
    if tiny_folder.name == "qwen2.5-vl":  # the converter leaves out the window, since all released ones have the same
        metadata, tensors = gguf_files.contents_of(mmproj_file)
        window = checkpoints.WITH_PROCESSOR[tiny_folder.name]["vision_config"]["window_size"]
        gguf_files.write(mmproj_file, metadata | {"clip.vision.window_size": window}, tensors)
    if tiny_folder.name == "smolvlm":  # the converter goes by this name, which the released configs have
        text = json.loads((folder / "config.json").read_text())["text_config"]
        checkpoints.edit_config(folder, text_config=text | {"architectures": ["VLlama3ForCausalLM"]})
    file = convert(folder, root / "model.gguf", *["--no-mtp"] * ("3.5" in tiny_folder.name))
    metadata, tensors = gguf_files.contents_of(file)
    return gguf_files.write(file, metadata | vocabulary(tiny_folder.name), tensors)


def _for_mmproj(folder, family):
    """The converter looks up one of Mistral's tokens, and expects Gemma 4's embeddings to be tied."""
    folder = shutil.copytree(folder, folder.with_name("for-mmproj"))
    if "mistral3" in family:
        marks = {"added_tokens_decoder": {checkpoints.IMAGE_START: {"content": "[IMG_BREAK]"}}}
        (folder / "tokenizer_config.json").write_text(json.dumps(marks))
    if "gemma4" in family:
        checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    return folder


def _as_released(family, tensors):
    for name, tensor in list(tensors.items()):
        if "mm_input_projection" in name:  # the converter always rounds it
            tensors[name] = tensor.half().float()
        elif name.startswith("vision_tower.") and "vision_model" not in name and "gemma3" in family:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")) and "vl" in family:
            tensors[name] = tensor.mT.contiguous()
