"""Tiny GGUF files, each with a dequantized copy in float32.

The gguf package writes the files and decodes the copy's weights. The keys and the order of rows follow llama.cpp's
converter. Blocks are random bytes, since the package cannot quantize to every type.
"""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES
from tests.support.models import checkpoints
from tests.support.models.reference import PASSAGE

TYPES = [*BLOCK_TYPES, "F16", "BF16"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_ARCHITECTURES = {
    "Llama": "llama",
    "Mistral": "llama",
    "Mixtral": "llama",
    "Qwen2": "qwen2",
    "Qwen2Moe": "qwen2moe",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3moe",
    "Granite": "granite",
    "GraniteMoe": "granitemoe",
    "DeepseekV2": "deepseek2",
    "DeepseekV3": "deepseek2",
}
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 320}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
}


# For types without a whole float16 scale: the bytes that decide a block's size, and a range that keeps it small.
_SMALL_SCALES = {"MXFP4": ([0], 120, 123), "NVFP4": ([0, 1, 2, 3], 0, 20), "IQ1_M": ([55], 0x10, 0x20)}


def _places_of_halves(kind):
    """Where a block has its float16 scales."""
    sizes = BLOCK_TYPES[kind].field_bytes
    places = [sum(sizes[:field]) for field, size in enumerate(sizes) if size == 2]
    return places[:1] if kind == "IQ4_XS" else places


def random_blocks(kind, *shape, size=0.06):
    """The bytes of a tensor whose weights are about this large."""
    columns, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    if columns == 1:
        return gguf.quantize((torch.randn(shape) * size).numpy(), Type[kind])
    blocks = torch.randint(256, (int(np.prod(shape)) // columns, block_bytes), dtype=torch.uint8)
    if kind in _SMALL_SCALES:
        places, low, high = _SMALL_SCALES[kind]
        blocks[:, places] = torch.randint(low, high, blocks[:, places].shape, dtype=torch.uint8)
        return blocks.view(*shape[:-1], -1).numpy()
    # A min that about centres the weights.
    ratios = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q2_K": 1.5}
    halves = (torch.rand(len(blocks), 2) / 4 + 1) * torch.tensor([1, ratios.get(kind, 1)])

    def with_scales(factor):
        for place, half in zip(_places_of_halves(kind), (halves * factor).half().T, strict=False):
            blocks[:, place : place + 2] = torch.tensor(half.numpy().copy().view("uint8")).view(-1, 2)
        return blocks.view(*shape[:-1], -1).numpy()

    return with_scales(size / float(gguf.dequantize(with_scales(1), Type[kind]).std()))


def tokenizer():
    """Byte-level BPE with SmolLM's way of splitting."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_SIZES["vocab_size"], special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([PASSAGE], trainer)
    return made


def vocabulary_of(source, splitting="smollm"):
    """The metadata of a byte-level tokenizer."""
    ids = source.get_vocab()
    tokens = sorted(ids, key=ids.get)
    added = source.get_added_tokens_decoder()
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kinds[added[i].special]) if i in added else 1 for i in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in json.loads(source.to_str())["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }


def _settings(config, architecture):
    values = {key: getattr(config, source, None) for key, source in _KEYS.items()}
    counts = (getattr(config, key, None) for key in ("n_routed_experts", "num_local_experts", "num_experts"))
    rope = config.rope_parameters
    values |= {"expert_count": next(filter(None, counts), None), "rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        }
    if architecture != "llama":
        values["attention.sliding_window"] = None
    if architecture == "deepseek2":
        values |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0),
            "expert_weights_norm": bool(config.norm_topk_prob),
            "expert_gating_func": 2 if config.model_type == "deepseek_v3" else 1,
        }
        if getattr(config, "topk_method", None) == "greedy":
            values["expert_group_count"] = values["expert_group_used_count"] = None
    else:
        values["attention.key_length"] = getattr(config, "head_dim", None)
    return {f"{architecture}.{key}": value for key, value in values.items() if value is not None}


def _views(model, architecture):
    """Each GGUF name, with a view of the model's weights in the file's order."""
    config = model.config
    member = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == architecture)
    name_map = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        layer = f"blk.{name.split('.')[2]}" if "layers" in name else ""
        stored_name = name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith("experts.gate_up_proj"):
            gate, up = weight.chunk(2, dim=1)
            yield f"{layer}.ffn_gate_exps.weight", gate, gate.shape
            yield f"{layer}.ffn_up_exps.weight", up, up.shape
        elif name.endswith("experts.down_proj"):
            yield f"{layer}.ffn_down_exps.weight", weight, weight.shape
        elif name.endswith((".gate.weight", ".router.weight")):
            yield f"{layer}.ffn_gate_inp.weight", weight, weight.shape
        elif name.endswith("correction_bias"):
            yield f"{layer}.exp_probs_b.bias", weight, weight.shape
        elif name.endswith("shared_expert_gate.weight"):
            yield stored_name, weight, weight.shape[1:]
        elif name.endswith("kv_b_proj.weight"):
            by_head = weight.view(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = by_head.tensor_split([config.qk_nope_head_dim], dim=1)
            yield f"{layer}.attn_k_b.weight", keys.mT, keys.mT.shape
            yield f"{layer}.attn_v_b.weight", values, values.shape
        elif re.search(r"\.[qk]_proj", name) and architecture in ("llama", "granite", "granitemoe"):
            head_dim = model.model.layers[0].self_attn.head_dim
            yield stored_name, weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2), weight.shape
        else:
            yield stored_name, weight, weight.shape


def write(path, metadata, tensors, **options):
    """`tensors` are arrays with their types. Returns the path of the first part."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def contents(name, kinds, **changes):
    """A file's metadata and tensors, and the model that they decode to. Matrices take the kinds in turn."""
    family, options, *_ = checkpoints.TINY[name]
    architecture = _ARCHITECTURES[family]
    sizes = dict(_SIZES)
    if "moe_intermediate_size" in options:
        sizes["moe_intermediate_size"] = 64
    if architecture == "deepseek2":
        sizes |= {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "mlp_bias": False}
        if rope := options.get("rope_parameters"):  # a file holds only one of the two gains
            sizes["rope_parameters"] = rope | {"mscale": rope["mscale_all_dim"]}
    model = checkpoints.random_model(name, **sizes | changes)
    tensors = {}
    for index, (stored_name, view, shape) in enumerate(_views(model, architecture)):
        kind = kinds[index % len(kinds)]
        if len(shape) == 1 or "gate_inp" in stored_name:
            tensors[stored_name] = view.reshape(shape).numpy(), "F32"
            continue
        fitting = next(one for one in (kind, "Q5_0", "F16") if shape[-1] % gguf.GGML_QUANT_SIZES[Type[one]][0] == 0)
        tensors[stored_name] = random_blocks(fitting, *shape), fitting
        view.copy_(torch.tensor(gguf.dequantize(tensors[stored_name][0], Type[fitting])).view(view.shape))
    rope = model.config.rope_parameters
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (unscaled / scaled).numpy(), "F32"
    metadata = {"general.architecture": architecture} | _settings(model.config, architecture)
    return metadata | vocabulary_of(tokenizer()), tensors, model


def save_pair(name, kinds, root, **changes):
    """Returns the file and the dequantized copy's folder."""
    metadata, tensors, model = contents(name, kinds, **changes)
    model.save_pretrained(root / "dequantized")
    return write(root / "model.gguf", metadata, tensors), root / "dequantized"
