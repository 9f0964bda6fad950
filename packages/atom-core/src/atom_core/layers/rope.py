"""Rotary position embeddings: the frequencies of each type, and the layer that turns positions into rotations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.layers.context import Context

# Read by transformers or by a host's own RoPE, with the values at which they change nothing.
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "use_fope": [False],
    "apply_yarn_scaling": [True],
    "llama_4_scaling_beta": [0],
}


class Rope(nn.Module):
    """RoPE (Su et al., 2021): from positions [tokens] to their cosines and sines [tokens, 2, rotary_dim / 2].

    They are computed once a step for all layers. With no table there is no limit on the position.
    """

    def __init__(self, config: Config, context: Context, head_dim: int, partial: bool = False) -> None:
        """A `partial` family lets its config rotate only the leading channels of a head."""
        super().__init__()
        self.context = context
        parameters = rope_parameters(config)
        parameters.require(_NOT_IMPLEMENTED)
        kind_key = parameters.first_of("rope_type", "type")
        kind = parameters.text(kind_key, "default")
        if kind not in _SCALINGS:
            raise parameters.invalid(kind_key, f"ATOM supports only the RoPE types {', '.join(_SCALINGS)}")
        rotary_dim = _partial_rotary_dim(config, parameters, head_dim) if partial else head_dim
        if not partial and parameters.number("partial_rotary_factor", 1.0) != 1:
            raise parameters.invalid("partial_rotary_factor", "this architecture rotates whole heads")
        if parameters.number("rope_theta") <= 1:
            raise parameters.invalid("rope_theta", "must be above 1")
        parameters.require({"rope_dim": [rotary_dim]})
        if rotary_dim % 2:
            raise config.invalid("head_dim", f"RoPE cannot pair up {rotary_dim} channels")
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=context.device) / rotary_dim
        unscaled = 1.0 / parameters.number("rope_theta") ** exponents
        if config.has("gguf_rope_factors"):
            unscaled /= unscaled.new_tensor(config.numbers("gguf_rope_factors", len(unscaled)))
        self.frequencies, self.scale = _SCALINGS[kind](unscaled, parameters)
        if not self.frequencies.isfinite().all():
            raise parameters.invalid("factor", "that makes the frequencies overflow")

    def forward(self, positions: Tensor) -> Tensor:
        cos_sin = self.context.buffers.cos_sin(len(positions), 2, len(self.frequencies))
        self.context.kernels.rope_angles(cos_sin, positions, self.frequencies, self.scale)
        return cos_sin


class MultiAxisRope(Rope):
    """M-RoPE: frequencies take turns at time, height and width, for as many turns as `mrope_section` gives each."""

    def __init__(self, config: Config, context: Context, head_dim: int) -> None:
        super().__init__(config, context, head_dim, partial=True)
        parameters = rope_parameters(config)
        turns = parameters.integers("mrope_section", [11, 11, 10])
        if len(turns) != 3 or not parameters.flag("mrope_interleaved", True):
            raise parameters.invalid("mrope_section", "ATOM supports only three interleaved axes")
        axes = [i % 3 if i // 3 < turns[i % 3] else 0 for i in range(len(self.frequencies))]
        self.axes = torch.tensor(axes, device=context.device)

    def forward(self, positions: Tensor) -> Tensor:
        """`positions` are [tokens, 3]."""
        cos_sin = self.context.buffers.cos_sin(len(positions), 2, len(self.frequencies))
        self.context.kernels.rope_angles(cos_sin, positions, self.frequencies, self.scale, self.axes)
        return cos_sin


def cos_sin_of(radians: Tensor) -> Tensor:
    """[tokens, 2, pairs], as the `rope` op takes them."""
    return torch.stack([radians.cos(), radians.sin()], dim=1)


def rope_parameters(config: Config) -> Config:
    """One view of both spellings: `rope_parameters`, and `rope_scaling` with keys at the top level."""
    section = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    if any(isinstance(value, dict) for value in section.values.values()):
        raise config.invalid("rope_parameters", "ATOM does not support RoPE that differs by layer type")
    longest = config.values.get("max_position_embeddings")
    return section.with_defaults(
        {
            "rope_theta": config.section("rope_parameters").number("rope_theta", config.number("rope_theta", 10000.0)),
            "partial_rotary_factor": config.values.get("partial_rotary_factor"),
            "max_position_embeddings": longest,
            "original_max_position_embeddings": config.values.get("original_max_position_embeddings", longest),
        }
    )


def latent_softmax_gain(config: Config) -> float:
    """In MLA, YaRN's correction for all channels goes into the softmax's scale, once for queries and once for keys."""
    parameters = rope_parameters(config)
    mscale = parameters.number("mscale_all_dim", 0, allow_zero=True)
    if not mscale or parameters.text(parameters.first_of("rope_type", "type"), "default") == "default":
        return 1.0
    return _yarn_gain(parameters.number("factor"), mscale) ** 2


def _partial_rotary_dim(config: Config, parameters: Config, head_dim: int) -> int:
    """A config may give a count, a factor or both. Both say the same thing, so they must not be applied in turn."""
    from_factor = int(head_dim * parameters.number("partial_rotary_factor", 1.0))
    channels = config.integer("rotary_dim", from_factor)
    if parameters.has("partial_rotary_factor") and channels != from_factor:
        raise config.invalid("rotary_dim", f"partial_rotary_factor rotates {from_factor} channels")
    if not 0 < channels <= head_dim:
        raise config.invalid(config.first_of("rotary_dim", "partial_rotary_factor"), f"a head has {head_dim} channels")
    return channels


def _unscaled(frequencies: Tensor, parameters: Config) -> tuple[Tensor, float]:
    return frequencies, 1.0


def _linear(frequencies: Tensor, parameters: Config) -> tuple[Tensor, float]:
    return frequencies / parameters.number("factor"), 1.0


def _llama3(frequencies: Tensor, parameters: Config) -> tuple[Tensor, float]:
    """Slows the channels that turn only a few times within the original context, and blends in between."""
    turns = parameters.integer("original_max_position_embeddings") * frequencies / math.tau
    few = parameters.number("low_freq_factor")
    many = parameters.number("high_freq_factor")
    kept = ((turns - few) / (many - few)).nan_to_num().clamp(0, 1)
    return torch.lerp(frequencies / parameters.number("factor"), frequencies, kept), 1.0


def _yarn(frequencies: Tensor, parameters: Config) -> tuple[Tensor, float]:
    """YaRN (Peng et al., 2023). Like llama3, but blends by channel number, and also sharpens attention."""
    original = parameters.integer("original_max_position_embeddings")
    factor = parameters.number("factor", parameters.integer("max_position_embeddings") / original)
    num_pairs = len(frequencies)

    def channel_turning(turns: float) -> float:
        return num_pairs * math.log(original / (turns * math.tau), parameters.number("rope_theta"))

    first = channel_turning(parameters.number("beta_fast", 32))
    last = channel_turning(parameters.number("beta_slow", 1))
    if parameters.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * num_pairs - 1)
    slowed = ((torch.arange(num_pairs, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)

    mscale = parameters.number("mscale", 0, allow_zero=True)
    mscale_all_dim = parameters.number("mscale_all_dim", 0, allow_zero=True)
    if mscale and mscale_all_dim:
        scale = _yarn_gain(factor, mscale) / _yarn_gain(factor, mscale_all_dim)
    else:
        scale = _yarn_gain(factor, 1)
    return torch.lerp(frequencies, frequencies / factor, slowed), parameters.number("attention_factor", scale)


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


_SCALINGS: dict[str, Callable[[Tensor, Config], tuple[Tensor, float]]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
