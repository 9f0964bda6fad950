"""Qwen3-Next and Qwen3.5 in GGUF."""

import functools
import math

from torch import Tensor

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values
from atom_core.checkpoint.gguf.restoring import (
    as_floats,
    change_each,
    derived,
    less_one,
    log_of_negative,
    matching,
    reordered_columns,
    reordered_rows,
    reshaped,
    split_rows,
)
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.models.qwen import qwen_experts
from atom_core.models.qwen_next.delta_net import BY_HEAD_KEY
from atom_core.models.qwen_vl.gguf import qwen_vision

_IN_LAYERS = {
    "post_attention_norm": "post_attention_layernorm.{}",
    "attn_qkv": "self_attn.in_proj_qkv.{}",
    "attn_gate": "self_attn.in_proj_z.{}",
    "ssm_beta": "self_attn.in_proj_b.{}",
    "ssm_alpha": "self_attn.in_proj_a.{}",
    "attn_qkv_gate": "self_attn.qkv_then_z.{}",
    "ssm_beta_alpha": "self_attn.b_then_a.{}",
    "ssm_in": "self_attn.in_proj_qkvz.{}",
    "ssm_ba": "self_attn.in_proj_ba.{}",
    "ssm_conv1d": "self_attn.conv1d.{}",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.norm.{}",
    "ssm_out": "self_attn.out_proj.{}",
    "nextn.eh_proj": "eh_proj.{}",
    "nextn.enorm": "enorm.{}",
    "nextn.hnorm": "hnorm.{}",
    "nextn.shared_head_norm": "norm.{}",
}


def _hybrid(keys: Keys) -> Values:
    keys.ignore("rope.dimension_sections")  # they matter only with images
    values = settings.partly_rotated(keys, settings.decoder(keys)) | settings.draft_layers(keys)
    num_v_heads = keys.integer("ssm.time_step_rank")
    return values | {
        "mtp_num_hidden_layers": values["num_nextn_predict_layers"],
        "layer_types": _layer_types(keys, values["num_hidden_layers"]),
        "attention_bias": any(name.endswith(".attn_output.bias") for name in keys.header.tensors),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": num_v_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // max(1, num_v_heads),
    }


def _layer_types(keys: Keys, num_layers: int) -> list[str]:
    """Older files do not list them, but every file's tensors tell."""
    keys.ignore("attention.recurrent_layers", "full_attention_interval")
    is_recurrent = (f"blk.{layer}.ssm_a" in keys.header.tensors for layer in range(min(num_layers, keys.num_blocks)))
    return ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent]


def _experts(keys: Keys) -> Values:
    shared_size = keys.integer("expert_shared_feed_forward_length")
    return qwen_experts(keys) | {"shared_expert_intermediate_size": shared_size, "norm_topk_prob": True}


def _qwen3_next_config(keys: Keys) -> Values:
    """Newer converters take q, k, v and z apart, as Qwen3.5 has them."""
    by_head = any(name.endswith(".ssm_in.weight") for name in keys.header.tensors)
    return settings.model("Qwen3Next", "qwen3_next") | _hybrid(keys) | _experts(keys) | {BY_HEAD_KEY: by_head}


def _qwen35_config(keys: Keys) -> Values:
    return settings.model("Qwen3_5", "qwen3_5_text") | _hybrid(keys)


def _qwen35_moe_config(keys: Keys) -> Values:
    return settings.model("Qwen3_5Moe", "qwen3_5_moe_text") | _hybrid(keys) | _experts(keys)


def _restore(tensors: Tensors, config: Values, has_tiled_heads: bool) -> None:
    change_each(tensors, r"(?<!self_attn\.)norm\.weight", less_one)
    for name in matching(tensors, r"\.A_log"):
        net = name.removesuffix("A_log")
        _restore_delta_net(tensors, net, config)
        if has_tiled_heads:
            _group_value_heads(tensors, net, config)
    for name in matching(tensors, r"\.o_proj\.weight"):
        _split_attention(tensors, name.removesuffix("o_proj.weight"), config)
    # ATOM drafts with the first MTP layer, under the names that the checkpoint has for it.
    for head in range(min(config["mtp_num_hidden_layers"], limits.LAYERS)):
        layer = f"model.layers.{config['num_hidden_layers'] + head}."
        for name in [name for name in tensors if name.startswith(layer)]:
            tensors[name.replace(layer, f"mtp.layers.{head}.")] = tensors.pop(name)


def _sizes(config: Values) -> tuple[int, int]:
    """The channels of a delta net's queries and keys together, and those of its values."""
    return (
        2 * config["linear_num_key_heads"] * config["linear_key_head_dim"],
        config["linear_num_value_heads"] * config["linear_value_head_dim"],
    )


def _split(tensors: Tensors, joined: str, sizes: dict[str, int]) -> None:
    if joined in tensors:
        parts = split_rows(tensors.pop(joined), list(sizes.values()))
        tensors.update(zip(sizes, parts, strict=True))


def _split_attention(tensors: Tensors, attention: str, config: Values) -> None:
    """Undoes the converter's --fuse-qkv. Each query has its gate beside it."""
    kv_rows = config["num_key_value_heads"] * config["head_dim"]
    rows = {"q": 2 * config["num_attention_heads"] * config["head_dim"], "k": kv_rows, "v": kv_rows}
    for part in ("weight", "bias"):
        sizes = {f"{attention}{letter}_proj.{part}": size for letter, size in rows.items()}
        _split(tensors, f"{attention}in_proj_qkv.{part}", sizes)


def _restore_delta_net(tensors: Tensors, net: str, config: Values) -> None:
    qk_size, v_size = _sizes(config)
    num_k_heads = config["linear_num_key_heads"]
    num_v_heads = config["linear_num_value_heads"]
    rates = tensors[f"{net}A_log"]
    filters = tensors.get(f"{net}conv1d.weight", rates)
    are_in_groups = 0 < num_k_heads <= num_v_heads <= limits.HEADS_OR_EXPERTS and num_v_heads % num_k_heads == 0
    if not are_in_groups or rates.shape != (num_v_heads,) or filters.shape[:-1] != (qk_size + v_size,) or not v_size:
        raise corrupt(rates.file, f"{rates.name} and its convolution do not have the heads that the ssm keys give")
    tensors[f"{net}A_log"] = log_of_negative(rates)
    tensors[f"{net}conv1d.weight"] = reshaped(filters, (qk_size + v_size, 1, filters.shape[-1]))

    qkv, z, b, a = (f"{net}in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
    _split(tensors, f"{net}qkv_then_z.weight", {qkv: qk_size + v_size, z: v_size})
    _split(tensors, f"{net}b_then_a.weight", {b: num_v_heads, a: num_v_heads})
    if qkv in tensors and f"{net}in_proj_ba.weight" in tensors:
        tensors[b], tensors[a] = _betas_and_time_steps(tensors.pop(f"{net}in_proj_ba.weight"), num_k_heads)


def _betas_and_time_steps(by_head: StoredTensor, num_k_heads: int) -> list[StoredTensor]:
    """The converter leaves these two by key head, even where it has taken the other projections apart."""
    by_head = as_floats(by_head)
    if len(by_head.shape) != 2 or by_head.shape[0] % (2 * num_k_heads):
        raise corrupt(by_head.file, f"{by_head.name} does not divide among {num_k_heads} heads")

    def half(index: int, rows: Tensor) -> Tensor:
        halves: Tensor = rows.unflatten(0, (num_k_heads, 2, -1))
        return halves[:, index].flatten(0, 1).contiguous()

    shape = (by_head.shape[0] // 2, by_head.shape[1])
    return [derived(shape, functools.partial(half, index), by_head) for index in range(2)]


def _group_value_heads(tensors: Tensors, net: str, config: Values) -> None:
    """The converter lists the first value head of every key head, then every second one. ATOM has them by key head."""
    num_k_heads = config["linear_num_key_heads"]
    group_size = config["linear_num_value_heads"] // num_k_heads
    if group_size == 1:
        return
    heads = [member * num_k_heads + group for group in range(num_k_heads) for member in range(group_size)]
    # The queries and keys come first and stay, so these rows move in runs that divide both them and a value head.
    qk_size, _ = _sizes(config)
    run = math.gcd(qk_size, config["linear_value_head_dim"])
    num_fixed = qk_size // run
    runs_per_head = config["linear_value_head_dim"] // run
    moved = (num_fixed + head * runs_per_head + offset for head in heads for offset in range(runs_per_head))
    qkv_runs = [*range(num_fixed), *moved]

    orders = {
        **dict.fromkeys(("in_proj_qkv.weight", "conv1d.weight"), qkv_runs),
        **dict.fromkeys(("in_proj_z.weight", "in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_bias"), heads),
    }
    for name, order in orders.items():
        if net + name in tensors:
            tensors[net + name] = reordered_rows(tensors[net + name], order)
    if (output := f"{net}out_proj.weight") in tensors:
        tensors[output] = reordered_columns(tensors[output], heads)


_restore_qwen35 = functools.partial(_restore, has_tiled_heads=True)
QWEN3_NEXT = GgufMapping(_qwen3_next_config, _IN_LAYERS, restore=functools.partial(_restore, has_tiled_heads=False))
QWEN35 = GgufMapping(_qwen35_config, _IN_LAYERS, restore=_restore_qwen35, vision=qwen_vision("Qwen3_5", "qwen3_5"))
QWEN35_MOE = GgufMapping(
    _qwen35_moe_config, _IN_LAYERS, restore=_restore_qwen35, vision=qwen_vision("Qwen3_5Moe", "qwen3_5_moe")
)
