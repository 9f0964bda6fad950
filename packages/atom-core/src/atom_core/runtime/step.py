"""One forward pass, as a host describes it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from atom_core.runtime.long_context import RopeRun
from atom_core.runtime.lora import LoraRun


@dataclass(frozen=True)
class PagedBatch:
    """Where a step's requests write and read one group of caches. Tensors are int32 or int64."""

    query_starts: Tensor
    """[requests + 1]: where each request's tokens begin. Tokens after the last request are padding."""
    context_lens: Tensor
    """[requests]: each request's length, this step's tokens included."""
    page_table: Tensor
    """[requests, pages]. Entries past the context or behind the window are never read."""
    slots: Tensor
    """[tokens]: `page * page_size + offset` to write each token to, or -1 to skip it.

    Under PCP every rank pads its step to one length, and these are the slots of all ranks, end to end.
    """
    has_drafts: Tensor | None = None
    """[requests]: True where a request ends in draft tokens. Its recurrent state waits for `commit_accepted`."""
    image_spans: Tensor | None = None
    """[images, 2]: rising ranges of the step's tokens, within each of which a token also sees the later ones."""
    prompt_lens: Tensor | None = None
    """[requests]. A back end may take another path for a prompt's tokens than for generated ones.

    Without these, a request's only token in the step counts as generated, and several count as a prompt.
    """


class CachePlan(ABC):
    """A back end's buffers for the caches that share a page table. Made once, and updated once a step."""

    stays_causal = False
    """Whether it ignores `PagedBatch.image_spans`, in a model where only some layers see ahead."""

    @abstractmethod
    def update(self, batch: PagedBatch) -> None: ...

    def launch_shape(self) -> Hashable:
        """What the ops' launches depend on besides the count of tokens. A replay serves only steps that agree on it."""
        return None


@dataclass(frozen=True)
class Step:
    """The inputs of one forward pass. It may end in padding tokens."""

    token_ids: Tensor
    """[tokens]: the requests' tokens, end to end."""
    positions: Tensor
    """[tokens], or [axes, tokens] for a model that places images along several."""
    plans: Mapping[str, CachePlan]
    """By cache name, each already updated for this step."""
    embeddings: Tensor | None = None
    """[tokens, hidden], to use in place of the tokens' own."""
    tokens_across_dp: Sequence[int] | None = None
    """The token count of each DP rank, if the host knows them."""
    prior_hidden: Tensor | None = None
    """Runs the draft head: what `hidden_for_draft` gave at each position, whose next token is in `token_ids`."""
    deepstack: Tensor | None = None
    """[tokens, layers, hidden]: what images add to the residual after each of the first layers. Zeros for text."""
    sequence_ends: Tensor | None = None
    """[requests]: where each one's tokens end. A model that is not causal needs this, and whole requests."""
    token_types: Tensor | None = None
    """[tokens]: 1 in the second text of a pair, and otherwise 0. Only encoders read them."""
    loras: Sequence[LoraRun] = ()
    """In the order of the tokens. Those after the last run take the base model."""
    rope_runs: Sequence[RopeRun] = ()
    """Likewise, for a model with a `length_rule`. A step that only decodes needs none, since its positions tell."""
    wanted: Sequence[int] | None = None
    """The tokens whose hidden states will be read, if not all. The other rows of the result may hold anything."""
