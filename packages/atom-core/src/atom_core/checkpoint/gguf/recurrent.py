"""What the mappings of the families with Mamba-2 or short convolutions share."""

import math

from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import Tensors, Values
from atom_core.checkpoint.gguf.restoring import change_each, log_of_negative, reshaped
from atom_core.checkpoint.safetensors import StoredTensor


def mamba_names(module: str) -> dict[str, str]:
    """For a mapping's `in_layers`, given what a layer calls its Mamba-2."""
    names = {
        "ssm_in": "in_proj.{}",
        "ssm_conv1d": "conv1d.{}",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm.{}",
        "ssm_out": "out_proj.{}",
    }
    return {stored: f"{module}.{own}" for stored, own in names.items()}


def has_tensor(keys: Keys, name: str) -> bool:
    """Whether any layer has it."""
    return any(stored.endswith(f".{name}") for stored in keys.header.tensors)


def layers_with(keys: Keys, name: str) -> list[bool]:
    """Whether each layer has this tensor."""
    return [f"blk.{layer}.{name}" in keys.header.tensors for layer in range(keys.num_blocks)]


def mamba_sizes(keys: Keys) -> Values:
    """In the spelling of Granite 4 and Falcon-H1."""
    inner_size = keys.integer("ssm.inner_size")
    num_heads = keys.integer("ssm.time_step_rank")
    return {
        "mamba_d_ssm": inner_size,
        "mamba_expand": max(1, inner_size // max(1, keys.integer("embedding_length"))),
        "mamba_n_heads": num_heads,
        "mamba_d_head": inner_size // max(1, num_heads),
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_conv_bias": has_tensor(keys, "ssm_conv1d.bias"),
        "mamba_proj_bias": has_tensor(keys, "ssm_in.bias"),
    }


def restore_mamba(tensors: Tensors, config: Values) -> None:
    """A mapping's `restore`. The converter gives the heads' and the norm's weights a second axis."""
    change_each(tensors, r"\.(A_log|D)|\.(self_attn|mamba)\.norm\.weight", _flattened)
    change_each(tensors, r"\.A_log", log_of_negative)
    restore_filters(tensors, config)


def restore_filters(tensors: Tensors, config: Values) -> None:
    """A mapping's `restore`. The converter drops their middle axis."""
    change_each(tensors, r"\.conv1d\.weight", lambda one: reshaped(one, (*one.shape[:1], 1, *one.shape[1:])))


def _flattened(tensor: StoredTensor) -> StoredTensor:
    return reshaped(tensor, (math.prod(tensor.shape),))
