"""What llama.cpp's files of encoders have in common."""

from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import Tensors, Values
from atom_core.checkpoint.gguf.restoring import change_each, reshaped
from atom_core.errors import cannot_load

TOKEN_TYPES = "token_types.weight"
POST_NORMS = {"attn_output_norm": "attention_norm.{}", "layer_output_norm": "mlp_norm.{}"}
"""For a mapping's `in_layers`."""
EMBEDDINGS = {
    "token_embd_norm": "model.norm.{}",
    TOKEN_TYPES: "model.token_type_embeddings",
    "position_embd.weight": "model.position_embeddings",
}
"""For its `outside_layers`."""


def encoder(keys: Keys, class_name: str, model_type: str) -> Values:
    """What every encoder has, under BERT's names."""
    tensors = keys.header.tensors
    if "token_embd.weight" not in tensors:
        raise cannot_load(f"{keys.header.path} lacks token_embd.weight")
    hidden_size = keys.integer("embedding_length")
    num_heads = keys.integer("attention.head_count")
    keys.ignore("vocab_size")
    keys.require("attention.head_count_kv", num_heads)
    keys.require("attention.causal", False)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys.require(key, hidden_size // max(1, num_heads))
    # The converter chooses between the two by the name of the config's key.
    epsilon_key = "attention.layer_norm_epsilon"
    rms_key = "attention.layer_norm_rms_epsilon"
    epsilon = keys.number(rms_key if keys.has(rms_key) else epsilon_key)
    keys.require(epsilon_key, epsilon)
    token_types = tensors[TOKEN_TYPES].shape if TOKEN_TYPES in tensors else (0, hidden_size)
    return {
        "architectures": [f"{class_name}Model"],
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "type_vocab_size": token_types[0] if len(token_types) > 1 else 1,
        "num_hidden_layers": keys.num_blocks,
        "hidden_size": hidden_size,
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_attention_heads": num_heads,
        "max_position_embeddings": keys.integer("context_length"),
        "layer_norm_eps": epsilon,
    }


def restore_token_types(tensors: Tensors, config: Values) -> None:
    """A mapping's `restore`. llama.cpp's quantizer drops an axis of size 1."""
    shape = (config["type_vocab_size"], config["hidden_size"])
    change_each(tensors, "token_type_embeddings", lambda table: reshaped(table, shape))
