"""SmolVLM's vision encoder, from its mmproj file. The model's own file is a Llama."""

from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import encoder_sizes, id_of_mark, normalization
from atom_core.checkpoint.gguf.vocabulary import Vocabulary

_TILES_A_SIDE = 4
"""Of the released processors, for files that predate the key."""


def _describe(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    tile_size = keys.integer("image_size")
    merge = keys.integer("projector.scale_factor")
    vision = encoder_sizes(keys) | {
        "image_size": tile_size,
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }
    # The processor would add these to the tokenizer, beyond the model's vocabulary.
    for token in ("<fake_token_around_image>", "<end_of_utterance>"):
        id_of_mark(vocabulary, token)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "vision_config": vision,
        "scale_factor": merge,
        "image_token_id": id_of_mark(vocabulary, "<image>"),
    }
    tokens_a_side = tile_size // max(1, vision["patch_size"] * merge)
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": tokens_a_side**2}
    tiles = normalization(keys) | {
        "image_processor_type": "Idefics3ImageProcessor",
        "max_image_size": {"longest_edge": tile_size},
        "size": {"longest_edge": keys.integer("preproc_image_size", _TILES_A_SIDE * tile_size)},
    }
    return WithImages(config, {"processor_config.json": processor, "preprocessor_config.json": tiles})


SMOLVLM_VISION = VisionMapping("idefics3", _describe, {"v.post_ln": "norm.{}", "mm.model.fc": "projector.{}"})
