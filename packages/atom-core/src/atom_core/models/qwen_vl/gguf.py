"""Qwen3-VL in GGUF, and the vision encoder that Qwen3.5 shares. Without its mmproj file it is a Qwen3."""

import functools
import re
from collections.abc import Callable

import torch

from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values, VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import id_of_mark, normalization
from atom_core.checkpoint.gguf.restoring import derived
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.models.qwen import qwen3_config, qwen3_moe_config

_MARKS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
# The released processors scale each image to within these numbers of tokens.
_FEWEST_TOKENS = 64
_MOST_TOKENS = 16384
_FRAMES_PER_PATCH = 2
_DEEPSTACK = re.compile(r"v\.deepstack\.(?P<layer>\d{1,4})\.(?P<module>norm|fc1|fc2)\.(?P<part>weight|bias)")
_MERGER_PARTS = {"norm": "norm", "fc1": "up", "fc2": "down"}


def _describe(class_name: str, model_type: str, keys: Keys, vocabulary: Vocabulary) -> WithImages:
    keys.ignore("attention.layer_norm_epsilon")  # the converter gives the language model's
    patch_size = keys.integer("patch_size")
    merge_size = keys.integer("spatial_merge_size", 2)
    feeds_model = keys.items("is_deepstack_layers", bool) if keys.has("is_deepstack_layers") else []
    vision = {
        "depth": keys.integer("block_count"),
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_heads": keys.integer("attention.head_count"),
        "out_hidden_size": keys.integer("projection_dim"),
        "patch_size": patch_size,
        "temporal_patch_size": _FRAMES_PER_PATCH,
        "spatial_merge_size": merge_size,
        "num_position_embeddings": (keys.integer("image_size") // max(1, patch_size)) ** 2,
        "deepstack_visual_indexes": [layer for layer, feeds in enumerate(feeds_model) if feeds],
    }
    config = {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {"model_type": f"{model_type}_text", "rope_parameters": _axes(vocabulary)},
        "vision_config": vision,
        **{key: id_of_mark(vocabulary, token) for key, token in _MARKS.items()},
    }
    token_pixels = (patch_size * merge_size) ** 2
    processor = normalization(keys) | {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": patch_size,
        "temporal_patch_size": _FRAMES_PER_PATCH,
        "merge_size": merge_size,
        "size": {
            "shortest_edge": keys.integer("image_min_pixels", _FEWEST_TOKENS * token_pixels),
            "longest_edge": keys.integer("image_max_pixels", _MOST_TOKENS * token_pixels),
        },
    }
    files = {
        "preprocessor_config.json": processor | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    return WithImages(config, files)


def _axes(vocabulary: Vocabulary) -> Values:
    """M-RoPE's. The model's file has a fourth section, which is empty."""
    sections = vocabulary.keys.header.get_list(f"{vocabulary.architecture}.rope.dimension_sections", int)
    if any(sections[3:]):
        raise corrupt(vocabulary.path, f"its RoPE has the sections {sections!s:.60}, for more than three axes")
    return {"mrope_section": sections[:3], "mrope_interleaved": True}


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


def qwen_vision(class_name: str, model_type: str) -> VisionMapping:
    """For the family that has these names in transformers."""
    merger = {"v.post_ln": "merger.norm.{}", "mm.0": "merger.up.{}", "mm.2": "merger.down.{}"}
    return VisionMapping("qwen3vl_merger", functools.partial(_describe, class_name, model_type), merger, _restore)


def _for_text(config: Callable[[Keys], Values], keys: Keys) -> Values:
    """A text's tokens have the same position on every axis, which leaves plain RoPE."""
    keys.ignore("rope.dimension_sections", "n_deepstack_layers")
    return config(keys)


GGUF = GgufMapping(functools.partial(_for_text, qwen3_config), vision=qwen_vision("Qwen3VL", "qwen3_vl"))
MOE_GGUF = GgufMapping(functools.partial(_for_text, qwen3_moe_config), vision=qwen_vision("Qwen3VLMoe", "qwen3_vl_moe"))
