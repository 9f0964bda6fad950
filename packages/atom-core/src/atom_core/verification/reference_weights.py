"""A quantized checkpoint's tensors as plain float32, under the names that they would have unquantized.

On purpose this shares nothing with ATOM's readers and kernels, so that `verify` notices when those misread a format.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

_POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_GROUP = 32
_NVFP4_GROUP = 16
_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # of the nibbles of a word
_UNUSED_SCALE = re.compile(r"\.(input|input_global|output|[qkv])_scale(_ub)?$")
_FUSED_EXPERT = re.compile(r"(?P<layer>.*\.experts)\.(?P<expert>\d+)\.(?P<part>\w+_proj)\.(?P<kind>weight|bias)")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """As they are stored."""
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        files = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
        return {name: tensor for file in files for name, tensor in load_state_dict(str(file)).items()}
    weight_map = json.loads(index.read_text())["weight_map"]
    shards = {file: load_state_dict(str(folder / file)) for file in set(weight_map.values())}
    everything = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return everything | {name: shards[file][name] for name, file in weight_map.items() if name in shards[file]}


def dequantize_all(stored: Mapping[str, Tensor], declared: Mapping[str, Any]) -> dict[str, Tensor]:
    """`declared` is the `quantization_config`. The scales of activations and caches are left out."""
    tensors = {name: tensor for name, tensor in stored.items() if not _UNUSED_SCALE.search(name)}
    for name in stored:
        if name.endswith(".qweight"):
            _replace_words(tensors, name.removesuffix("qweight"), declared)
    for name, values in stored.items():
        stem = name.removesuffix("_packed").removesuffix("_blocks")
        scale_names = (f"{stem}_scale", f"{stem}_scale_inv", f"{stem}_scales", stem.removesuffix("weight") + "scale")
        scale_name = next((one for one in scale_names if one in stored), None)
        if scale_name is None:
            continue
        if values.is_floating_point() and values.itemsize > 1:
            if declared.get("quantization_status") == "decompressed":
                for suffix in ("scale", "zero_point", "shape", "g_idx", "global_scale"):
                    tensors.pop(f"{stem}_{suffix}", None)
            continue
        del tensors[name]
        scales = tensors.pop(scale_name)
        zeros = tensors.pop(f"{stem}_zero_point", None)
        shape = tensors.pop(f"{stem}_shape", None)
        if f"{stem}_g_idx" in tensors:
            groups = tensors.pop(f"{stem}_g_idx").long()
            zeros = None if zeros is None else zeros[:, groups]
            tensors[stem] = _dequantize(values, scales[:, groups], zeros, shape, {**declared, "group_size": 1})
        elif scales.dtype == torch.float8_e4m3fn:
            factor = tensors.pop(f"{stem}_scale_2", 1) / tensors.pop(f"{stem}_global_scale", 1)
            tensors[stem] = _fp4_levels(values) * scales.float().repeat_interleave(_NVFP4_GROUP, dim=-1) * factor
        elif name.endswith("_blocks"):  # GPT-OSS, which keeps its experts with their inputs first when they are plain
            tensors[stem] = _dequantize(values.flatten(-2), scales, zeros, shape, declared).mT.contiguous()
        else:
            tensors[stem] = _dequantize(values, scales, zeros, shape, declared)
    return tensors


def fuse_gates_and_ups(tensors: dict[str, Tensor]) -> None:
    """Of experts that are stored as three linear layers each."""
    for name in list(tensors):
        if (match := _FUSED_EXPERT.fullmatch(name)) and match["part"] == "gate_proj":
            halves = [tensors.pop(name), tensors.pop(name.replace(".gate_proj.", ".up_proj."))]
            tensors[name.replace(".gate_proj.", ".gate_up_proj.")] = torch.cat(halves)


def stack_fused_experts(tensors: dict[str, Tensor], inputs_first: bool) -> None:
    """Quark cuts stacks of experts into linear layers, which transformers does not put together again."""
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    fused_layers = {name.partition(".0.gate_up_proj.")[0] for name in tensors if ".0.gate_up_proj." in name}
    for name in list(tensors):
        if (match := _FUSED_EXPERT.fullmatch(name)) and match["layer"] in fused_layers:
            stack = f"{match['layer']}.{match['part']}" + ("_bias" if match["kind"] == "bias" else "")
            tensor = tensors.pop(name)
            stacks[stack][int(match["expert"])] = tensor.t() if inputs_first else tensor
    for stack in list(stacks):
        experts = stacks.pop(stack)
        tensors[stack] = torch.stack([experts[number] for number in sorted(experts)])


def unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each word along the last axis, lowest bits first."""
    fields = [words >> shift & (1 << bits) - 1 for shift in range(0, 8 * words.itemsize, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def _fp4_levels(values: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *(-magnitude for magnitude in _E2M1)])
    return table[unpack(values.view(torch.uint8), 4).int()]


def _replace_words(tensors: dict[str, Tensor], prefix: str, declared: Mapping[str, Any]) -> None:
    """One layer of GPTQ or AWQ."""
    words, zero_words, scales = (tensors.pop(prefix + part) for part in ("qweight", "qzeros", "scales"))
    bits = 32 * zero_words.shape[1] // scales.shape[1]
    packing = declared.get("packing_format", "")  # AutoRound's
    if "awq" in declared["quant_method"] + packing + (declared.get("backend") or ""):
        places = torch.tensor(_AWQ_OUTPUTS).argsort()
        levels, zeros = (unpack(one, bits).unflatten(1, (-1, 8))[..., places].flatten(1) for one in (words, zero_words))
    else:
        is_version_2 = declared.get("checkpoint_format", declared.get("format")) == "gptq_v2"
        if not is_version_2 and packing not in ("auto_round", "auto_round:gptqmodel"):
            zero_words = zero_words + sum(1 << shift for shift in range(0, 32, bits))
        levels = unpack(words.T, bits).T
        zeros = unpack(zero_words, bits)
        if declared.get("sym") is not False and len(zeros.unique()) == 1:
            zeros.fill_(1 << bits - 1)
    group_size = declared.get("group_size", declared.get("q_group_size", 128))
    if math.ceil(len(levels) / group_size) != len(scales):
        group_size = len(levels) // len(scales)
    groups = tensors.pop(f"{prefix}g_idx", torch.arange(len(levels)) // group_size).long()
    tensors[f"{prefix}weight"] = ((levels - zeros[groups]) * scales.float()[groups]).T.contiguous()


def _dequantize(
    values: Tensor, scales: Tensor, zeros: Tensor | None, shape: Tensor | None, declared: Mapping[str, Any]
) -> Tensor:
    """`values` are [..., outputs, packed inputs]."""
    block_sizes = _declared_blocks(declared)
    if values.dtype == torch.int32:
        bits = _packed_bits(values, shape, declared)
        levels = unpack(values, bits)[..., : None if shape is None else int(shape[-1])] - 2.0 ** (bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:  # packed too, but down the outputs
            zeros = unpack(zeros.mT, bits).mT[..., : scales.shape[-2], :] - 2.0 ** (bits - 1)
    elif not values.is_floating_point() and scales.dtype in _POWERS_OF_TWO:
        levels = _fp4_levels(values)
        block_sizes = [(1, _MX_GROUP)]
    else:
        levels = values.float()
    if scales.dtype in _POWERS_OF_TWO:
        scales = scales.view(torch.float8_e8m0fnu)
        block_sizes.append((1, _MX_GROUP))
    if zeros is not None:
        levels = levels - _spread(zeros.float(), levels.shape, block_sizes)
    return levels * _spread(scales.float(), levels.shape, block_sizes)


def _packed_bits(words: Tensor, shape: Tensor | None, declared: Mapping[str, Any]) -> int:
    widths = {weights["num_bits"] for weights in _find(declared, "weights")}
    if shape is not None:
        widths = {bits for bits in widths if math.ceil(int(shape[-1]) * bits / 32) == words.shape[-1]}
    if len(widths) != 1:
        raise ValueError(f"nothing says how many bits the weights packed as {list(words.shape)} have")
    return int(widths.pop())


def _declared_blocks(declared: Mapping[str, Any]) -> list[tuple[int, int]]:
    """(outputs, inputs) of each size of block that shares a scale."""
    blocks = [size for key in ("weight_block_size", "block_structure", "block_size") for size in _find(declared, key)]
    groups = [(1, size) for size in _find(declared, "group_size") if size > 0]
    return [*map(tuple, blocks), *groups]


def _find(section: Mapping[str, Any], wanted: str) -> Iterator[Any]:
    """The values of a key at any depth, but for what concerns activations."""
    for key, value in section.items():
        if key == wanted and value is not None:
            yield value
        elif isinstance(value, dict) and not key.startswith(("input_", "output_")):
            yield from _find(value, wanted)


def _spread(per_block: Tensor, shape: torch.Size, block_sizes: list[tuple[int, int]]) -> Tensor:
    """One value for each block becomes one for each weight."""
    *stack, rows, columns = shape
    for height, width in (*block_sizes, (1, columns), (rows, columns)):
        grid = (*stack, math.ceil(rows / height), math.ceil(columns / width))
        if [size for size in grid if size > 1] == list(per_block.squeeze().shape):
            by_row = per_block.reshape(grid).repeat_interleave(height, dim=-2)[..., :rows, :]
            return by_row.repeat_interleave(width, dim=-1)[..., :columns]
    raise ValueError(f"no declared block size gives {list(per_block.shape)} scales for {list(shape)} weights")
