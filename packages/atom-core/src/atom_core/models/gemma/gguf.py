"""Gemma 2, Gemma 3 with its vision encoder, and EmbeddingGemma, from llama.cpp's files."""

import logging

from atom_core.checkpoint.gguf import restoring, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values, VisionMapping, WithImages
from atom_core.checkpoint.gguf.mmproj import encoder_sizes, id_of_mark, normalization
from atom_core.checkpoint.gguf.pooling import DENSE_FOLDERS, dense_shapes
from atom_core.checkpoint.gguf.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SANDWICH_NORMS = {**settings.POST_NORMS, "ffn_norm": "pre_feedforward_layernorm.{}"}
# No key holds the scale of the scores. By hidden size and heads, these two 27B models alone do not take a head's.
_SCORE_DIVISORS = {(4608, 32): 144, (5376, 32): 168}
_IMAGE_TOKEN = "<image_soft_token>"


def _gemma(keys: Keys) -> Values:
    values = settings.decoder(keys) | settings.grouped_query(keys)
    widths = (values["hidden_size"], values["num_attention_heads"])
    return values | {"query_pre_attn_scalar": _SCORE_DIVISORS.get(widths, values["head_dim"])}


def _gemma2(keys: Keys) -> Values:
    own = {
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        "layer_types": settings.layer_types(keys, period=2),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }
    return settings.model("Gemma2", "gemma2") | _gemma(keys) | own


def _gemma3(keys: Keys) -> Values:
    values = settings.model("Gemma3", "gemma3_text") | _gemma(keys)
    if window := keys.integer("attention.sliding_window", 0):
        values["sliding_window"] = window
    return values | {
        "layer_types": settings.layer_types(keys, period=6 if window else 1),
        "rope_parameters": settings.rope_by_layer_kind(keys, values["rope_parameters"], sliding_base=10000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def _embedding_gemma(keys: Keys) -> Values:
    keys.require("attention.causal", False)
    if not dense_shapes(keys.header):
        logger.warning(
            "%s has no Dense modules, so its embeddings differ from EmbeddingGemma's in sentence-transformers. "
            "llama.cpp's converter keeps them with --sentence-transformers-dense-modules.",
            keys.header.path,
        )
    keys.ignore(*(f"{name}_feat_{end}" for name in DENSE_FOLDERS for end in ("in", "out")))  # the tensors' shapes
    own = {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True, "is_causal": False}
    return _gemma3(keys) | own


def _describe_vision(keys: Keys, vocabulary: Vocabulary) -> WithImages:
    image_size = keys.integer("image_size")
    patch_size = keys.integer("patch_size")
    tokens_a_side = image_size // max(1, patch_size * keys.integer("projector.scale_factor", 4))
    num_tokens = tokens_a_side**2
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": _image_token(vocabulary)}
    vision = encoder_sizes(keys) | {
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "image_size": image_size,
        "vision_use_head": False,
    }
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "vision_config": vision,
        "mm_tokens_per_image": num_tokens,
        **{f"{role}_index": id_of_mark(vocabulary, token) for role, token in marks.items()},
    }
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": num_tokens}
    crops = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": image_size, "width": image_size}}
    files = {"processor_config.json": processor, "preprocessor_config.json": processor | crops | normalization(keys)}
    return WithImages(config, files, marks)


def _image_token(vocabulary: Vocabulary) -> str:
    """It only keeps a place for the encoder's output. Most files end just before it, and then a spare one will do."""
    spare = (token for token in reversed(vocabulary.tokens) if token.startswith("<unused"))
    return _IMAGE_TOKEN if _IMAGE_TOKEN in vocabulary.ids else next(spare, _IMAGE_TOKEN)


def _restore_vision(tensors: Tensors) -> None:
    restoring.change_each(tensors, r"projector_norm\.weight", restoring.less_one)


_VISION = VisionMapping(
    "gemma3",
    _describe_vision,
    {"v.post_ln": "norm.{}", "mm.soft_emb_norm": "projector_norm.{}", "mm.input_projection.weight": "projector"},
    _restore_vision,
)
GEMMA2 = GgufMapping(_gemma2, SANDWICH_NORMS, restore=restoring.centre_norms)
GEMMA3 = GgufMapping(_gemma3, SANDWICH_NORMS, restore=restoring.centre_norms, vision=[_VISION])
EMBEDDING = GgufMapping(
    _embedding_gemma,
    SANDWICH_NORMS,
    {name: f"{folder}.linear.{{}}" for name, folder in DENSE_FOLDERS.items()},
    restoring.centre_norms,
)
