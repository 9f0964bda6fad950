"""The types of RoPE, each of which stretches the frequencies to a longer context in its own way."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.runtime.long_context import LengthRule


class Beyond(NamedTuple):
    """The frequencies of sequences that are longer than the original context, in a type that gives them others."""

    rule: LengthRule
    at_length: Callable[[int], Tensor]


class Scaled(NamedTuple):
    """What a type makes of the plain frequencies."""

    frequencies: Tensor
    scale: float = 1.0
    """Of the cosines and sines."""
    beyond: Beyond | None = None


def _unscaled(frequencies: Tensor, parameters: Config) -> Scaled:
    return Scaled(frequencies)


def _linear(frequencies: Tensor, parameters: Config) -> Scaled:
    return Scaled(frequencies / parameters.number("factor"))


def _proportional(frequencies: Tensor, parameters: Config) -> Scaled:
    """Only the fastest pairs turn. Unlike a partial RoPE's, they keep their places and rates in the whole head."""
    num_turning = int(len(frequencies) * parameters.number("partial_rotary_factor", 1.0))
    frequencies = frequencies / parameters.number("factor", 1.0)
    frequencies[num_turning:] = 0
    return Scaled(frequencies)


def _llama3(frequencies: Tensor, parameters: Config) -> Scaled:
    """Slows the channels that turn only a few times within the original context, and blends in between."""
    turns = parameters.integer("original_max_position_embeddings") * frequencies / math.tau
    few = parameters.number("low_freq_factor")
    many = parameters.number("high_freq_factor")
    kept = ((turns - few) / (many - few)).nan_to_num().clamp(0, 1)
    return Scaled(torch.lerp(frequencies / parameters.number("factor"), frequencies, kept))


def _yarn(frequencies: Tensor, parameters: Config) -> Scaled:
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
        scale = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    else:
        scale = yarn_gain(factor, 1)
    # In transformers' order of operations, since positions multiply any difference in rounding.
    kept = 1 - slowed
    blended = frequencies / factor * (1 - kept) + frequencies * kept
    return Scaled(blended, parameters.number("attention_factor", scale))


def yarn_gain(factor: float, mscale: float) -> float:
    """How much YaRN lengthens queries and keys."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _dynamic(frequencies: Tensor, parameters: Config) -> Scaled:
    """Dynamic NTK: beyond the trained context, the base grows with the length."""
    parameters.require({"alpha": [{}]})
    original = parameters.integer("max_position_embeddings")
    factor = parameters.number("factor")
    exponents = torch.linspace(0, 1, len(frequencies), device=frequencies.device)

    def at_length(length: int) -> Tensor:
        stretch = 1 + factor * (length / original - 1)
        return frequencies / torch.pow(stretch, exponents)

    return Scaled(frequencies, beyond=Beyond(LengthRule(original, recomputes=False), at_length))


def _longrope(frequencies: Tensor, parameters: Config) -> Scaled:
    """LongRoPE (Ding et al., 2024): a divisor for each frequency within the original context, and another beyond it."""
    parameters.require({"short_mscale": [{}], "long_mscale": [{}]})
    original = parameters.integer("original_max_position_embeddings", minimum=2)
    factor = parameters.number("factor", parameters.integer("max_position_embeddings") / original)
    scale = parameters.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    short = frequencies.new_tensor(parameters.numbers("short_factor", len(frequencies)))
    long = frequencies.new_tensor(parameters.numbers("long_factor", len(frequencies)))
    long_frequencies = frequencies / long
    beyond = Beyond(LengthRule(original, recomputes=True), lambda length: long_frequencies)
    return Scaled(frequencies / short, scale, beyond)


SCALINGS: dict[str, Callable[[Tensor, Config], Scaled]] = {
    "default": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _dynamic,
    "longrope": _longrope,
}
