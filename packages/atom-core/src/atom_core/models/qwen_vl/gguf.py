"""The Qwen-VL models in GGUF, and the vision encoder that Qwen3.5 shares with Qwen3-VL.

Without its mmproj file, each is a Qwen2 or a Qwen3.
"""

import functools
import math
import re
from collections.abc import Callable

import torch

from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values, VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import id_of_mark, normalization
from atom_core.checkpoint.gguf.restoring import derived
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.models.qwen import qwen2_config, qwen3_config, qwen3_moe_config

_MARKS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
# The released processors scale each image to within these numbers of tokens.
_FEWEST_TOKENS = {"Qwen2VL": 4, "Qwen3VL": 64}
_MOST_TOKENS = 16384
_FRAMES_PER_PATCH = 2
_DEEPSTACK = re.compile(r"v\.deepstack\.(?P<layer>\d{1,4})\.(?P<module>norm|fc1|fc2)\.(?P<part>weight|bias)")
_MERGER = {"v.post_ln": "merger.norm.{}", "mm.0": "merger.up.{}", "mm.2": "merger.down.{}"}
_MERGER_PARTS = {"norm": "norm", "fc1": "up", "fc2": "down"}


def _sizes(keys: Keys) -> Values:
    keys.ignore("attention.layer_norm_epsilon")  # the converter gives the language model's
    return {
        "depth": keys.integer("block_count"),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_heads": keys.integer("attention.head_count"),
        "out_hidden_size": keys.integer("projection_dim"),
        "patch_size": keys.integer("patch_size"),
        "temporal_patch_size": _FRAMES_PER_PATCH,
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
    }


def _sizes_before_qwen3(keys: Keys) -> Values:
    """The file's size of an image means nothing, and for Qwen2-VL its size of the MLP is the language model's width."""
    keys.ignore("image_size")
    vision = _sizes(keys)
    if up := keys.header.tensors.get("v.blk.0.ffn_up.weight"):
        vision["intermediate_size"] = math.prod(up.shape) // max(1, vision["hidden_size"])
    return vision


def _describe_qwen2(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    vision = _sizes_before_qwen3(keys)
    vision["embed_dim"] = vision["hidden_size"]
    vision["mlp_ratio"] = vision.pop("intermediate_size") // max(1, vision["embed_dim"])
    vision["hidden_size"] = vision.pop("out_hidden_size")
    return _with_encoder("Qwen2VL", "qwen2_vl", vision, keys, vocabulary)


def _describe_qwen25(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    vision = _sizes_before_qwen3(keys)
    period = max(1, keys.integer("n_wa_pattern"))
    vision["fullatt_block_indexes"] = list(range(period - 1, keys.num_blocks, period))
    vision["window_size"] = keys.integer("window_size", 112)
    return _with_encoder("Qwen2_5_VL", "qwen2_5_vl", vision, keys, vocabulary)


def _describe_qwen3(class_name: str, model_type: str, keys: Keys, vocabulary: Vocabulary) -> WithImages:
    vision = _sizes(keys)
    feeds_model = keys.items("is_deepstack_layers", bool) if keys.has("is_deepstack_layers") else []
    vision["num_position_embeddings"] = (keys.integer("image_size") // max(1, vision["patch_size"])) ** 2
    vision["deepstack_visual_indexes"] = [layer for layer, feeds in enumerate(feeds_model) if feeds]
    return _with_encoder(class_name, model_type, vision, keys, vocabulary)


def _with_encoder(class_name: str, model_type: str, vision: Values, keys: Keys, vocabulary: Vocabulary) -> WithImages:
    generation = "Qwen2VL" if class_name.startswith("Qwen2") else "Qwen3VL"
    axes: Values = {"mrope_section": _sections(vocabulary)}
    if generation == "Qwen3VL":
        axes["mrope_interleaved"] = True
    config = {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {"model_type": f"{model_type}_text", "rope_parameters": axes},
        "vision_config": vision,
        **{key: id_of_mark(vocabulary, token) for key, token in _MARKS.items()},
    }
    token_pixels = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    processor = normalization(keys) | {
        "processor_class": f"{class_name if generation == 'Qwen2VL' else generation}Processor",
        "patch_size": vision["patch_size"],
        "temporal_patch_size": _FRAMES_PER_PATCH,
        "merge_size": vision["spatial_merge_size"],
        "size": {
            "shortest_edge": keys.integer("image_min_pixels", _FEWEST_TOKENS[generation] * token_pixels),
            "longest_edge": keys.integer("image_max_pixels", _MOST_TOKENS * token_pixels),
        },
    }
    files = {
        "preprocessor_config.json": processor | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": processor | {"video_processor_type": f"{generation}VideoProcessor"},
    }
    return WithImages(config, files)


def _sections(vocabulary: Vocabulary) -> list[int]:
    """M-RoPE's. The model's file has a fourth, which is empty."""
    sections = vocabulary.keys.header.get_list(f"{vocabulary.architecture}.rope.dimension_sections", int)
    if any(sections[3:]):
        raise corrupt(vocabulary.path, f"its RoPE has the sections {sections!s:.60}, for more than three axes")
    return sections[:3]


def _restore(tensors: Tensors) -> None:
    """The converter gives each frame of a patch a tensor, and numbers a deepstack's merger by its layer."""
    frames = [tensors[name] for name in ("patches.weight", "v.patch_embd.weight.1") if name in tensors]
    if len(frames) == _FRAMES_PER_PATCH and len({(frame.shape, frame.dtype) for frame in frames}) == 1:
        shape = (*frames[0].shape[:2], _FRAMES_PER_PATCH, *frames[0].shape[2:])
        tensors["patches.weight"] = derived(shape, lambda *both: torch.stack(both, dim=2), *frames)
        del tensors["v.patch_embd.weight.1"]
    found = [match for name in tensors if (match := _DEEPSTACK.fullmatch(name))]
    layers = sorted({int(match["layer"]) for match in found})
    for match in found:
        merger = f"deepstack_merger_list.{layers.index(int(match['layer']))}"
        tensors[f"{merger}.{_MERGER_PARTS[match['module']]}.{match['part']}"] = tensors.pop(match[0])


def qwen_vision(class_name: str, model_type: str) -> list[VisionMapping]:
    """Qwen3-VL's encoder, for the family that has these names in transformers."""
    describe = functools.partial(_describe_qwen3, class_name, model_type)
    return [VisionMapping("qwen3vl_merger", describe, _MERGER, _restore)]


def _for_text(config: Callable[[Keys], Values], keys: Keys) -> Values:
    """A text's tokens have the same position on every axis, which leaves plain RoPE."""
    keys.ignore("rope.dimension_sections", "n_deepstack_layers")
    return config(keys)


QWEN2_GGUF = GgufMapping(
    functools.partial(_for_text, qwen2_config),
    vision=[
        VisionMapping("qwen2vl_merger", _describe_qwen2, _MERGER, _restore),
        VisionMapping("qwen2.5vl_merger", _describe_qwen25, _MERGER, _restore),
    ],
)
GGUF = GgufMapping(functools.partial(_for_text, qwen3_config), vision=qwen_vision("Qwen3VL", "qwen3_vl"))
MOE_GGUF = GgufMapping(functools.partial(_for_text, qwen3_moe_config), vision=qwen_vision("Qwen3VLMoe", "qwen3_vl_moe"))
