"""Rotary position embeddings: their keys in a config, and the layers that turn positions into rotations."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.stored_rope import frequency_divisors
from atom_core.errors import UnsupportedError
from atom_core.kernels.arguments import Growth
from atom_core.kernels.features import Feature
from atom_core.layers.attention.rope_scaling import SCALINGS, yarn_gain
from atom_core.layers.context import Context
from atom_core.runtime.long_context import LengthRule

CosSin = Tensor | Mapping[str, Tensor]
"""What a `Rope` gives, or a `RopeSet`."""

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

    def __init__(
        self, config: Config, context: Context, head_dim: int, partial: bool = False, growth: Growth | None = None
    ) -> None:
        """A `partial` family lets its config rotate only the leading channels of a head."""
        super().__init__()
        self.context = context
        self.growth = growth
        self.axes: Tensor | None = None
        """For each frequency, its axis in positions that are [tokens, axes]."""
        self._cos_sin = context.buffers.new(torch.float32)
        parameters = rope_parameters(config)
        parameters.require(_NOT_IMPLEMENTED)
        kind_key = parameters.first_of("rope_type", "type")
        kind = parameters.text(kind_key, "default")
        if kind not in SCALINGS:
            raise parameters.invalid(kind_key, f"ATOM supports only the RoPE types {', '.join(SCALINGS)}")
        reads_share_itself = kind == "proportional"
        rotary_dim = (
            _partial_rotary_dim(config, parameters, head_dim) if partial and not reads_share_itself else head_dim
        )
        if not (partial or reads_share_itself) and parameters.number("partial_rotary_factor", 1.0) != 1:
            raise parameters.invalid("partial_rotary_factor", "this architecture rotates whole heads")
        if parameters.number("rope_theta") <= 1:
            raise parameters.invalid("rope_theta", "must be above 1")
        parameters.require({"rope_dim": [rotary_dim]})
        if rotary_dim % 2:
            raise config.invalid("head_dim", f"RoPE cannot pair up {rotary_dim} channels")
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=context.device) / rotary_dim
        unscaled = 1.0 / parameters.number("rope_theta") ** exponents
        if divisors := frequency_divisors(config, len(unscaled)):
            unscaled /= unscaled.new_tensor(divisors)
        self.frequencies, self.scale, beyond = SCALINGS[kind](unscaled, parameters)
        self.max_length = max(beyond.rule.original, context.context_length) if beyond else None
        self.beyond = beyond if beyond and context.context_length > beyond.rule.original else None
        """None if every request that the host admits has the same frequencies."""
        if not (self.frequencies.isfinite().all() and self._at_length(context.context_length).isfinite().all()):
            raise parameters.invalid("factor", "that makes the frequencies overflow")
        if self.beyond:
            original = self.beyond.rule.original
            context.require(Feature.PYTHON_IN_STEP, f"{kind} RoPE beyond its original {original} tokens")
        if context.groups.pcp.size > 1:
            self.require_original_length("under PCP")

    def forward(self, positions: Tensor) -> Tensor:
        cos_sin = self._cos_sin(len(positions), 2, len(self.frequencies))
        kernels = self.context.kernels
        if self.beyond:
            lengths = self.context.buffers.rope_lengths(len(positions))
            kernels.call(lambda: self._by_length(cos_sin, positions, lengths))
        else:
            kernels.rope_angles(cos_sin, positions, self.frequencies, self.scale, self.axes, growth=self.growth)
        return cos_sin

    def require_original_length(self, where: str) -> None:
        """Called by what cannot give each request frequencies of its own."""
        if self.beyond:
            original = self.beyond.rule.original
            raise UnsupportedError(
                f"ATOM does not take dynamic RoPE or LongRoPE beyond the original context {where}. "
                f"Ask for a context of at most {original} tokens."
            )

    def _at_length(self, length: int) -> Tensor:
        if self.beyond and length > self.beyond.rule.original:
            return self.beyond.at_length(length)
        return self.frequencies

    def _by_length(self, cos_sin: Tensor, positions: Tensor, lengths: Tensor) -> None:
        """One op for each run of tokens that agree on the length. Runs change with every step, so none is recorded."""
        start = 0
        for length, run in groupby(lengths.tolist()):
            tokens = slice(start, start + len(list(run)))
            self.context.kernels.rope_angles(
                cos_sin[tokens], positions[tokens], self._at_length(length), self.scale, self.axes, growth=self.growth
            )
            start = tokens.stop


class MultiAxisRope(Rope):
    """M-RoPE: `mrope_section` gives time, height and width their numbers of frequencies.

    The three take turns if `interleaved`, and otherwise each has a run of its own.
    """

    def __init__(
        self, config: Config, context: Context, head_dim: int, default_turns: list[int], interleaved: bool = True
    ) -> None:
        super().__init__(config, context, head_dim, partial=interleaved)
        parameters = rope_parameters(config)
        turns = parameters.integers("mrope_section", default_turns)
        num_pairs = len(self.frequencies)
        if len(turns) != 3 or parameters.flag("mrope_interleaved", interleaved) != interleaved:
            kind = "interleaved" if interleaved else "consecutive"
            raise parameters.invalid("mrope_section", f"ATOM supports only three {kind} axes")
        if interleaved:
            axes = [i % 3 if i // 3 < turns[i % 3] else 0 for i in range(num_pairs)]
        elif sum(turns) == num_pairs:
            axes = [axis for axis, count in enumerate(turns) for _ in range(count)]
        else:
            raise parameters.invalid("mrope_section", f"must add up to a head's {num_pairs} frequencies")
        self.axes = torch.tensor(axes, device=context.device)
        if context.images:  # whose positions do not count tokens
            self.require_original_length("with images")


class RopeSet(nn.ModuleDict):
    """Several RoPEs of one model. It gives the cosines and sines of each, by name."""

    def forward(self, positions: Tensor) -> dict[str, Tensor]:
        return {name: rope(positions) for name, rope in self.items()}


class RopeNames(NamedTuple):
    """The members of a `RopeSet` that one layer takes."""

    queries: str
    keys: str | None
    """None leaves them as they are."""


def length_rule_of(model: nn.Module) -> LengthRule | None:
    """That of the model's RoPEs, if a request that the host admits can outgrow their original context."""
    rules = {rope.beyond.rule: rope for rope in model.modules() if isinstance(rope, Rope) and rope.beyond}
    if len(rules) > 1:
        rules[min(rules)].require_original_length("where layers differ in it")
    return next(iter(rules), None)


def rope_by_layer_kind(
    config: Config, context: Context, head_dim: int, sliding_theta_key: str | None = None, full_head_dim: int = 0
) -> RopeSet:
    """A RoPE for "full_attention" layers and one for "sliding_attention" ones.

    Older configs describe only the first. The second is then unscaled, on the same base unless that has its own key.
    """
    parameters = config.section("rope_parameters")
    if _is_by_layer_kind(parameters):
        full = dict(parameters.section("full_attention").values)
        sliding = dict(parameters.section("sliding_attention").values)
    else:
        full = dict(parameters.values)
        sliding = {}
    if "rope_theta" not in sliding:
        shared = parameters if parameters.has("rope_theta") else config
        sliding["rope_theta"] = config.number(sliding_theta_key) if sliding_theta_key else shared.number("rope_theta")
    full_config = config.with_values({"rope_parameters": full})
    sliding_config = config.with_values({"rope_parameters": sliding, "rope_scaling": None})
    return RopeSet(
        {
            "full_attention": Rope(full_config, context, full_head_dim or head_dim),
            "sliding_attention": Rope(sliding_config, context, head_dim),
        }
    )


def with_rope_values(config: Config, values: Mapping[str, Any]) -> Config:
    """The config with these in its RoPE section, under whichever spelling it has."""
    key = _section_key(config)
    return config.with_values({key: {**config.section(key).values, **values}})


def cos_sin_of(radians: Tensor) -> Tensor:
    """[tokens, 2, pairs], as the `rope` op takes them."""
    return torch.stack([radians.cos(), radians.sin()], dim=1)


def rope_parameters(config: Config) -> Config:
    """One view of both spellings: `rope_parameters`, and `rope_scaling` with keys at the top level."""
    section = config.section(_section_key(config))
    if _is_by_layer_kind(section):
        raise config.invalid(_section_key(config), "this architecture has one RoPE for all its layers")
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
    return yarn_gain(parameters.number("factor"), mscale) ** 2


def _section_key(config: Config) -> str:
    return "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"


def _is_by_layer_kind(section: Config) -> bool:
    return any(isinstance(value, dict) for value in section.values.values())


def _partial_rotary_dim(config: Config, parameters: Config, head_dim: int) -> int:
    """A config may give a count, a factor or both. Both say the same thing, so they must not be applied in turn."""
    from_factor = int(head_dim * parameters.number("partial_rotary_factor", 1.0))
    channels = config.integer("rotary_dim", from_factor)
    if parameters.has("partial_rotary_factor") and channels != from_factor:
        raise config.invalid("rotary_dim", f"partial_rotary_factor rotates {from_factor} channels")
    if not 0 < channels <= head_dim:
        raise config.invalid(config.first_of("rotary_dim", "partial_rotary_factor"), f"a head has {head_dim} channels")
    return channels
