"""What a host and the draft loop tell each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from atom_core.runtime.step import PagedBatch, Step

Method = Literal["ngram", "mtp", "eagle3", "draft_model"]
NO_TOKEN = -1


@dataclass(frozen=True)
class Options:
    """What the user has asked for, or else `DEFAULT_HEAD`."""

    method: Method
    max_drafts: int
    """For one request in one step."""
    model: str | None = None
    """The folder, GGUF file or hub name of an EAGLE3 head or a draft model."""
    revision: str | None = None
    shortest_match: int = 1
    """Of n-grams, as is `longest_match`."""
    longest_match: int = 1
    cache_dir: str | None = None
    """For a hub name, as is `token`. Both are the target's."""
    token: str | bool | None = field(default=None, repr=False)
    in_bursts: bool = False
    """Whether the decode loop drafts by itself, so that the host knows of no speculation."""

    @property
    def kind(self) -> Literal["head", "host"]:
        """For `Backbone.speculation`."""
        return "head" if self.method == "mtp" else "host"


DEFAULT_HEAD = Options("mtp", max_drafts=3, in_bursts=True)


class Verified(NamedTuple):
    """A step whose tokens have been chosen."""

    step: Step
    batch: PagedBatch
    """That of the cache `Speculator.followed`."""
    hidden: Tensor
    """[tokens, hidden_size], as the model returned them."""
    rows: Tensor
    """[requests]: a number below the host's most requests, which each keeps while it runs."""
    num_rejected: Tensor
    """[requests]: how many of each one's last tokens in the step are rejected."""
    next_tokens: Tensor
    """[requests]: what follows the last that does. It was chosen, or is the next of a prompt."""


class Requests(NamedTuple):
    """Those that want drafts. Each has a newest token, which the model has not yet read."""

    rows: Tensor
    """[requests], as in `Verified`."""
    lengths: Tensor
    """[requests]: the tokens before the newest."""
    capacities: Tensor
    """[requests]: how many tokens each has pages for."""
    page_table: Tensor
    """[requests, pages] of the cache `Speculator.followed`."""
    histories: Callable[[], Sequence[NDArray[Any]]]
    """Gives each one's tokens, the newest included. Heads never ask."""

    def first(self, count: int) -> "Requests":
        tensors = (self.rows, self.lengths, self.capacities, self.page_table)
        rows, lengths, capacities, page_table = (tensor[:count] for tensor in tensors)
        return Requests(rows, lengths, capacities, page_table, lambda: self.histories()[:count])
