"""Tiny checkpoints in each weight format, each with a dequantized copy in float32.

compressed-tensors writes and reads back its own layouts, and transformers decodes GPT-OSS's. The others are
written here.
"""

import re
import shutil

import torch

from tests.support.models import checkpoints

# Wide enough for several blocks, and for 128 x 128 blocks to leave partial ones on both sides.
_SIZES = {"hidden_size": 192, "intermediate_size": 160, "moe_intermediate_size": 96}
_HEADS = {"head_dim": 32}
_MLA = {"q_lora_rank": 64, "kv_lora_rank": 160, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 32}
_MATRIX = re.compile(r"(language_model\.)?model\.(language_model\.)?layers\..*(_proj|_mqa|\.w\d|_linear)(\.weight)?")


def _vary(weight):
    """Unequal sizes from block to block, or a scale taken from the wrong one would go unseen."""
    rows, columns = (2 ** torch.linspace(-1.5, 0.5, size) for size in weight.shape[-2:])
    return weight * rows[:, None] * columns * 0.7


def _fp8(weight, block=(None, None)):
    size = [step or whole for step, whole in zip(block, weight.shape[-2:], strict=True)]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[
        ..., : weight.shape[-2], : weight.shape[-1]
    ]
    values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def _fp8_format(block, suffix, squeeze=False):
    def quantize(weight):
        values, scales, dequantized = _fp8(weight, block)
        return {"": values, suffix: scales.squeeze() if squeeze else scales}, dequantized

    return quantize


def random_mxfp4(*shape):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def _gpt_oss_mxfp4(weight):
    if weight.ndim == 2:
        return {"": weight}, weight
    blocks, scales, dequantized = random_mxfp4(*weight.mT.shape)
    return {"_blocks": blocks, "_scales": scales}, dequantized


def _quark_mxfp4(weight):
    blocks, scales, dequantized = random_mxfp4(1, *weight.shape)
    return {"": blocks[0].flatten(1), "_scale": scales[0]}, dequantized[0].T


def _compressed_tensors(layout, **arguments):
    def quantize(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme, initialize_module_for_quantization

        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        initialize_module_for_quantization(linear, scheme)
        state = {**linear.state_dict(), "weight": weight}
        largest = (
            448 if (arguments["type"], arguments["num_bits"]) == ("float", 8) else 2 ** (arguments["num_bits"] - 1)
        )
        state["weight_scale"] = 2.0 ** torch.randint(-2, 1, state["weight_scale"].shape) / 2 ** largest.bit_length()
        if layout == "nvfp4-pack-quantized":
            state["weight_scale"] = 2.0 ** torch.randint(3, 6, state["weight_scale"].shape) * 1.25
            state["weight_global_scale"] = 2.0 ** torch.randint(8, 11, (1,))  # it decodes in bfloat16
        elif layout != "mxfp4-pack-quantized":
            state["weight_scale"] *= 1 + torch.rand_like(state["weight_scale"])
        state["weight_zero_point"] = torch.zeros_like(state["weight_zero_point"])
        if not arguments.get("symmetric", True):
            state["weight_zero_point"].random_(-4, 4)
        compressor = BaseCompressor.get_value_from_registry(layout)
        stored = compressor.compress(state, scheme)
        dequantized = compressor.decompress(stored, scheme)["weight"].float()
        return {name.removeprefix("weight"): tensor for name, tensor in stored.items()}, dequantized

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    ignore = ["lm_head", r"re:.*mlp\.gate$"]
    return quantize, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ignore}


def _reordered(quantize, config):
    """compressed-tensors no longer writes these, so its columns are shuffled here."""

    def shuffle(weight):
        from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

        stored, dequantized = quantize(weight)
        order = torch.randperm(weight.shape[1])
        codes = unpack_from_int32(stored["_packed"], 4, weight.shape)[:, order]
        return stored | {"_packed": pack_to_int32(codes, 4), "_g_idx": (order // 32).int()}, dequantized[:, order]

    config["config_groups"]["group_0"]["weights"] = config["config_groups"]["group_0"]["weights"] | {
        "actorder": "group"
    }
    return shuffle, config


def _modelopt_nvfp4(weight):
    blocks, scales, dequantized = random_mxfp4(1, *weight.shape)
    levels = dequantized[0].T / (scales[0] - 127.0).exp2().repeat_interleave(32, dim=1)
    fine = (torch.rand(len(weight), weight.shape[1] // 16) * 300 + 100).to(torch.float8_e4m3fn)
    factor = (torch.rand(()) + 1) / 12000
    dequantized = levels * fine.float().repeat_interleave(16, dim=1) * factor
    return {"": blocks[0].flatten(1), "_scale": fine, "_scale_2": factor, ".input_scale": torch.ones(())}, dequantized


def _mxfp8(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 448).log2().ceil()
    spread = exponents.exp2().repeat_interleave(32, dim=-1)
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"": values, "_scale_inv": (exponents + 127).to(torch.uint8)}, values.float() * spread


def _words(codes, bits, places=range(8)):
    """Packs the last axis. `places` says which of a word's codes each of its fields holds."""
    fields = codes.unflatten(-1, (-1, 32 // bits))[..., list(places)[: 32 // bits]]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _inputs_first(method, bits, group_size, symmetric=False, **keys):
    """AWQ or GPTQ."""

    def quantize(weight):
        rows, columns = weight.shape
        groups = torch.randperm(columns) if keys.get("desc_act") else torch.arange(columns)
        groups //= columns if group_size == -1 else group_size
        grid = (int(groups.max()) + 1, rows)
        codes = torch.randint(2**bits, (columns, rows))
        zeros = 2 ** (bits - 1) + torch.randint(-2, 3, grid) * (not symmetric)
        if not symmetric:
            zeros[0, :2] = torch.tensor([0, 2**bits - 1])
        scales = ((torch.rand(grid) + 0.5) / 2 ** (bits + 2)).half()
        dequantized = ((codes - zeros[groups]) * scales[groups].float()).T
        if method == "awq":
            places = [0, 2, 4, 6, 1, 3, 5, 7]
            return {
                ".qweight": _words(codes, 4, places),
                ".qzeros": _words(zeros, 4, places),
                ".scales": scales,
            }, dequantized
        less = keys.get("checkpoint_format") != "gptq_v2"
        stored = {".qweight": _words(codes.T, bits).T, ".qzeros": _words(zeros - int(less), bits), ".scales": scales}
        return stored | {".g_idx": groups.int()}, dequantized

    return quantize, {"quant_method": method, "bits": bits, "group_size": group_size, "sym": symmetric, **keys}


def _auto_round(quantize, config, packing_format):
    layout = {key: config[key] for key in ("bits", "group_size", "sym")}
    extra = {"lm_head": {"bits": 16, "data_type": "float"}}
    return quantize, {"quant_method": "auto-round", "packing_format": packing_format, "extra_config": extra, **layout}


def _quark(quantize, **weight):
    layers = {"global_quant_config": {"weight": weight}, "exclude": ["lm_head", "*.mlp.gate"]}
    return quantize, {"quant_method": "quark", "export": {"weight_format": "real_quantized"}, **layers}


_FP8 = {"quant_method": "fp8", "modules_to_not_convert": ["gate", "mlp.gate", "lm_head"]}
_FLOAT8, _INT8, _INT4 = ({"type": kind, "num_bits": bits} for kind, bits in (("float", 8), ("int", 8), ("int", 4)))
_GROUPS = {"strategy": "group", "group_size": 32}
FORMATS = {
    "fp8 tensor": (_fp8_format((None, None), "_scale", squeeze=True), _FP8),
    "fp8 channel": (_fp8_format((1, None), "_scale"), _FP8),
    "fp8 blocks": (_fp8_format((128, 128), "_scale_inv"), {**_FP8, "weight_block_size": [128, 128]}),
    "mxfp4": (_gpt_oss_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
    "compressed fp8 tensor": _compressed_tensors("float-quantized", strategy="tensor", **_FLOAT8),
    "compressed fp8 channel": _compressed_tensors("float-quantized", strategy="channel", **_FLOAT8),
    "compressed fp8 blocks": _compressed_tensors(
        "float-quantized", strategy="block", block_structure=[16, 32], **_FLOAT8
    ),
    "compressed int8": _compressed_tensors("int-quantized", strategy="channel", **_INT8),
    "compressed int8 asymmetric": _compressed_tensors("int-quantized", strategy="channel", symmetric=False, **_INT8),
    "compressed int8 packed": _compressed_tensors("pack-quantized", symmetric=False, **_GROUPS, **_INT8),
    "compressed int4": _compressed_tensors("pack-quantized", **_GROUPS, **_INT4),
    "compressed int4 channel": _compressed_tensors("pack-quantized", strategy="channel", **_INT4),
    "compressed int4 asymmetric": _compressed_tensors("pack-quantized", symmetric=False, **_GROUPS, **_INT4),
    "compressed mxfp4": _compressed_tensors("mxfp4-pack-quantized", type="float", num_bits=4, **_GROUPS),
    "compressed int4 reordered": _reordered(
        *_compressed_tensors("pack-quantized", symmetric=False, **_GROUPS, **_INT4)
    ),
    "compressed nvfp4": _compressed_tensors(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "modelopt nvfp4": (_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt fp8": (
        _fp8_format((None, None), "_scale", squeeze=True),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "fbgemm fp8": (_fp8_format((1, None), "_scale"), {"quant_method": "fbgemm_fp8"}),
    "awq": _inputs_first("awq", 4, 32, version="GEMM"),
    "gptq symmetric": _inputs_first("gptq", 4, 128, symmetric=True),
    "gptq reordered": _inputs_first("gptq", 4, 64, desc_act=True),
    "gptq v2 in 8 bits by channel": _inputs_first("gptq", 8, -1, checkpoint_format="gptq_v2"),
    "auto-round": _auto_round(*_inputs_first("gptq", 4, 32, symmetric=True), "auto_round:auto_gptq"),
    "auto-round asymmetric": _auto_round(*_inputs_first("gptq", 4, 32, checkpoint_format="gptq_v2"), "auto_round"),
    "auto-round as awq": _auto_round(*_inputs_first("awq", 4, 32), "auto_round:auto_awq"),
    "mxfp8": (_mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head"]}),
    "quark fp8 tensor": _quark(
        _fp8_format((None, None), "_scale", squeeze=True), dtype="fp8_e4m3", qscheme="per_tensor"
    ),
    "quark fp8 channel": _quark(
        _fp8_format((1, None), "_scale", squeeze=True), dtype="fp8_e4m3", qscheme="per_channel"
    ),
    "quark mxfp4": _quark(_quark_mxfp4, dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0"),
}


def _stored_name(weight_name, suffix):
    return (weight_name.removesuffix(".weight") if suffix.startswith(".") else weight_name) + suffix


def save_pair(name, weight_format, root, stacked=False, embeddings=False, experts_format=None, **sizes):
    """Returns the two folders. The config does not speak of any `experts_format`."""
    quantized = root / "quantized"
    dequantized = root / "dequantized"
    sizes = _SIZES | (_MLA if "deepseek" in name else _HEADS) | sizes
    checkpoints.random_model(name, **sizes).save_pretrained(dequantized, save_original_format=not stacked)
    shutil.copytree(dequantized, quantized)
    _, config = FORMATS[weight_format]
    exact_weights = {}

    def quantize_all(tensors):
        for key in [key for key in tensors if _MATRIX.fullmatch(key) or (embeddings and "embed_tokens" in key)]:
            quantize, _ = FORMATS[experts_format if experts_format and ".experts." in key else weight_format]
            stored, exact_weights[key] = quantize(_vary(tensors.pop(key)))
            tensors.update({_stored_name(key, suffix): tensor.contiguous() for suffix, tensor in stored.items()})

    checkpoints.edit_tensors(quantized, quantize_all)
    checkpoints.edit_config(quantized, quantization_config=config)
    checkpoints.edit_tensors(
        dequantized, lambda tensors: tensors.update({key: exact_weights[key].contiguous() for key in exact_weights})
    )
    return quantized, dequantized
