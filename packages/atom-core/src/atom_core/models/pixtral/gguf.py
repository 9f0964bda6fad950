"""Mistral 3's vision encoder, from its mmproj file. The model's own file is a `mistral3`, or if older a `llama`."""

from atom_core.checkpoint import stored_rope
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import Tensors, Values, VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import encoder_sizes, id_of_mark, normalization
from atom_core.checkpoint.gguf.vocabulary import Vocabulary


def _describe(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    keys.ignore("attention.layer_norm_epsilon")  # transformers has no key for it
    longest_edge = keys.integer("image_size")
    merge = keys.integer("spatial_merge_size")
    vision = encoder_sizes(keys) | {
        "model_type": "pixtral",
        "image_size": longest_edge,
        "hidden_act": "gelu" if keys.header.get("clip.use_gelu", bool, False) else "silu",
        stored_rope.INTERLEAVED_KEY: True,
    }
    for token in ("[IMG_BREAK]", "[IMG_END]"):
        id_of_mark(vocabulary, token)
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": _as_mistral(vocabulary),
        "vision_config": vision,
        "spatial_merge_size": merge,
        "multimodal_projector_bias": "mm.1.bias" in keys.header.tensors,
        "image_token_index": id_of_mark(vocabulary, "[IMG]"),
    }
    processor = {"processor_class": "PixtralProcessor", "patch_size": vision["patch_size"], "spatial_merge_size": merge}
    scaling = normalization(keys) | {
        "image_processor_type": "PixtralImageProcessor",
        "patch_size": vision["patch_size"],
        "size": {"longest_edge": keys.integer("preproc_image_size", longest_edge)},
    }
    return WithImages(config, {"processor_config.json": processor, "preprocessor_config.json": scaling})


def _as_mistral(vocabulary: Vocabulary) -> Values:
    if vocabulary.architecture != "llama":
        return {}
    window = vocabulary.keys.header.get("llama.attention.sliding_window", int, 0)
    return {"model_type": "mistral", "sliding_window": window or None}


def _restore(tensors: Tensors) -> None:
    """The embedding of the token between an image's rows is a copy of the language model's."""
    tensors.pop("v.token_embd.img_break", None)


PIXTRAL_VISION = VisionMapping(
    "pixtral",
    _describe,
    {
        "v.pre_ln": "ln_pre.{}",
        "mm.input_norm": "norm.{}",
        "mm.patch_merger": "merger.{}",
        "mm.1": "linear_1.{}",
        "mm.2": "linear_2.{}",
    },
    _restore,
    telltale="mm.patch_merger.weight",  # which Pixtral 12B lacks
)
