"""Tiny GGUF files, each with a dequantized copy in float32.

The gguf package writes the files and decodes the copy's weights. The keys and the order of rows follow llama.cpp's
converter. Blocks are random bytes, since the package cannot quantize to every type.
"""

import json
import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from atom_core.checkpoint.gguf.blocks import BLOCK_TYPES
from atom_core.verification.reference_gguf import Layout
from tests.support.models import checkpoints
from tests.support.models.reference import PASSAGE

TYPES = [*BLOCK_TYPES, "F16", "BF16"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
FAMILIES = [
    "llama-tied-biased",
    "rope-llama3",
    "rope-linear",
    "rope-yarn",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2-moe",
    "qwen3-moe",
    "granite",
    "granite-moe",
    "deepseek-v2",
    "deepseek-v2-lite",
    "deepseek-v3",
    "deepseek-v32",
    "deepseek-v4",
    "gemma2",
    "gemma3-tied",
    "gemma4",
    "gemma4-moe",
    "glm-dsa",
    "glm4-moe",
    "glm4-moe-lite",
    "gpt-oss",
    "llama4",
    "minimax-m2",
    "minimax-m3",
    "ministral3",
    "olmo2",
    "olmo3",
    "phi3",
    "phi3-longrope",
    "smollm3",
]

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
    "Glm4MoeLite": "deepseek2",
    "DeepseekV32": "deepseek32",
    "DeepseekV4": "deepseek4",
    "GlmMoeDsa": "glm-dsa",
    "Glm4Moe": "glm4moe",
    "Gemma2": "gemma2",
    "Gemma3Text": "gemma3",
    "Gemma4Text": "gemma4",
    "Gemma4": "gemma4",
    "GptOss": "gpt-oss",
    "Llama4Text": "llama4",
    "MiniMaxM2": "minimax-m2",
    "MiniMaxM3VLText": "minimax-m3",
    "Ministral3": "mistral3",
    "Olmo2": "olmo2",
    "Olmo3": "olmo2",
    "Phi3": "phi3",
    "SmolLM3": "smollm3",
}
_LLAMA4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
_GEMMA3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": None}
AS_RELEASED = {
    "gemma2": {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "gemma3-tied": _GEMMA3,
    "gemma3-with-vision": _GEMMA3,
    "gpt-oss": {"swiglu_limit": 7.0},
    "llama4": _LLAMA4,
    "llama4-text-only": _LLAMA4 | {"use_qk_norm": True},
    "minimax-m3": {"swiglu_limit": 7.0},
    "deepseek-v2-lite": {"n_group": 1, "topk_group": 1},
    "deepseek-v4": {"compress_rates": None},
}
"""Changes to a tiny model, for the settings that no file holds."""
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
    "attention.key_length": "head_dim",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.block_size": "index_block_size",
    "attention.indexer.local_blocks": "index_local_blocks",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "rope.dimension_count": "qk_rope_head_dim",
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
    stated = config.to_dict()
    values = {key: stated.get(source) for key, source in _KEYS.items()}
    counts = (stated.get(key) for key in ("n_routed_experts", "num_local_experts", "num_experts"))
    values["expert_count"] = next(filter(None, counts), None)
    if architecture in ("qwen2", "qwen2moe", "qwen3", "qwen3moe"):
        values["attention.sliding_window"] = None
    if architecture in ("gpt-oss", "llama4", "minimax-m2", "minimax-m3"):
        values["expert_feed_forward_length"] = config.intermediate_size
    if architecture in ("gemma4", "olmo2") and "layer_types" in stated:
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if "no_rope_layers" in stated:
        values["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    if "n_shared_experts" in stated:
        values["expert_weights_norm"] = bool(config.norm_topk_prob)
    values |= _rope_settings(config.rope_parameters, architecture)
    if architecture in ("glm4moe", "minimax-m2", "minimax-m3", "phi3"):
        head_dim = stated.get("head_dim", config.hidden_size // config.num_attention_heads)
        values["rope.dimension_count"] = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    if architecture in _OWN_SETTINGS:
        values |= _OWN_SETTINGS[architecture](config)
    return {f"{architecture}.{key}": value for key, value in values.items() if value is not None}


def _rope_settings(parameters, architecture):
    rope = parameters.get("full_attention") or parameters.get("compress") or parameters
    values = {
        "rope.freq_base": parameters.get("main", rope)["rope_theta"],
        "rope.freq_base_swa": parameters.get("sliding_attention", {}).get("rope_theta"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        }
    if "mscale_all_dim" in rope:
        values["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * (1 if architecture == "mistral3" else 0.1)
    return values


def _latent_settings(config):
    values = {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "expert_gating_func": 1 if config.model_type == "deepseek_v2" else 2,
    }
    if getattr(config, "topk_method", None) == "greedy":
        values["expert_group_count"] = values["expert_group_used_count"] = None
    if config.model_type == "glm_moe_dsa":
        values["attention.indexer.types"] = [kind == "full" for kind in config.indexer_types]
    if config.model_type == "glm4_moe_lite":
        values |= {"leading_dense_block_count": 1, "expert_gating_func": None}
    return values


def _deepseek4_settings(config):
    return {
        "attention.compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
    }


def _gemma4_settings(config):
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    return {
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [config.intermediate_size * (1 + (layer >= first_wide)) for layer in range(len(layers))],
        "expert_used_count": config.top_k_experts,
    }


def _minimax_m3_settings(config):
    return {
        "feed_forward_length": config.dense_intermediate_size,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "attention.indexer.top_k": config.index_topk_blocks,
    }


def _phi3_settings(config):
    original = config.original_max_position_embeddings
    is_long = config.rope_parameters["rope_type"] == "longrope"
    gain = math.sqrt(1 + math.log(config.max_position_embeddings / original, original)) if is_long else None
    return {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain}


_OWN_SETTINGS = {
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _latent_settings),
    "deepseek4": _deepseek4_settings,
    "gemma4": _gemma4_settings,
    "llama4": lambda config: {"feed_forward_length": config.intermediate_size_mlp},
    "minimax-m3": _minimax_m3_settings,
    "phi3": _phi3_settings,
}


def _rope_tensors(decoder):
    """The scalings that a file holds as a number for each frequency."""
    rope = decoder.config.rope_parameters
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") == "llama3":
        scaled = decoder.rotary_emb.inv_freq
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": unscaled / scaled}
    if rope.get("rope_type") == "proportional":
        return {"rope_freqs.weight": torch.where(decoder.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)}
    lengths = ("short", "long") if rope.get("rope_type") == "longrope" else ()
    return {f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]) for length in lengths}


def write(path, metadata, tensors, **options):
    """`tensors` are arrays with their types. Returns the path of the first part."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    finish(writer)
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def sized_model(name, **changes):
    """A tiny model that a file can describe, and whose matrices are wide enough for every type."""
    options = checkpoints.TINY[name].options
    sizes = _SIZES | AS_RELEASED.get(name, {})
    if "moe_intermediate_size" in options:
        sizes["moe_intermediate_size"] = 64
    if "vocab_size_per_layer_input" in options:
        sizes |= {"vocab_size_per_layer_input": sizes["vocab_size"], "hidden_size_per_layer_input": 32}
    if "kv_lora_rank" in options:
        sizes |= {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "mlp_bias": False}
        if rope := options.get("rope_parameters"):  # a file holds only one of the two gains
            sizes["rope_parameters"] = rope | {"mscale": rope["mscale_all_dim"]}
    if name == "phi3-longrope":
        sizes["rope_parameters"] = options["rope_parameters"] | {"partial_rotary_factor": 3 / 32}
    if name == "deepseek-v4":
        sizes["intermediate_size"] = sizes["moe_intermediate_size"]
    if name == "ministral3":
        sizes["rope_parameters"] = options["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.7}
    return checkpoints.random_model(name, **sizes | changes)


def _pieces(model, architecture):
    config = model.config.get_text_config()
    layout = Layout(architecture, config)
    for name, weight in model.state_dict().items():
        if "vision" not in name and not (name == "lm_head.weight" and config.tie_word_embeddings):
            yield from layout.pieces(name.replace("language_model.", ""), weight)


def contents(name, kinds, **changes):
    """A file's metadata and tensors, and the model that they decode to. Matrices take the kinds in turn."""
    architecture = _ARCHITECTURES[checkpoints.TINY[name].family]
    model = sized_model(name, **changes)
    tensors = {}
    for index, (stored_name, view, shape, offset) in enumerate(_pieces(model, architecture)):
        kind = kinds[index % len(kinds)]
        if not view.is_floating_point():
            tensors[stored_name] = view.int().numpy(), "I32"
        elif len(shape) == 1 or "gate_inp" in stored_name or stored_name.endswith(".bias"):
            tensors[stored_name] = (view + offset).reshape(shape).numpy(), "F32"
        else:
            fitting = next(one for one in (kind, "Q5_0", "F16") if shape[-1] % gguf.GGML_QUANT_SIZES[Type[one]][0] == 0)
            tensors[stored_name] = random_blocks(fitting, *shape), fitting
            view.copy_(torch.tensor(gguf.dequantize(tensors[stored_name][0], Type[fitting])).view(view.shape))
            if fitting == "NVFP4" and not (architecture == "gemma4" and "down_exps" in stored_name):
                scales = torch.rand(shape[0] if "_exps" in stored_name else 1) + 0.5
                view *= scales.view(-1, *[1] * (view.ndim - 1))
                tensors[stored_name.replace(".weight", ".scale")] = scales.numpy(), "F32"
                tensors[stored_name.replace(".weight", ".input_scale")] = (scales * 3).numpy(), "F32"
    decoder = getattr(model.model, "language_model", model.model)
    tensors |= {stored_name: (values.numpy(), "F32") for stored_name, values in _rope_tensors(decoder).items()}
    metadata = {"general.architecture": architecture} | _settings(decoder.config, architecture)
    return metadata | vocabulary_of(tokenizer()), tensors, model


def save_pair(name, kinds, root, **changes):
    """Returns the file and the dequantized copy's folder."""
    metadata, tensors, model = contents(name, kinds, **changes)
    model.save_pretrained(root / "dequantized")
    return write(root / "model.gguf", metadata, tensors), root / "dequantized"


def contents_of(file):
    """The metadata and the tensors of any file, as `write` takes them."""
    reader = gguf.GGUFReader(file)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type.name) for tensor in reader.tensors}
