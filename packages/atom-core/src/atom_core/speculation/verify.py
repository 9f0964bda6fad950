"""Judges drafts.

Each token is chosen just as it would be without drafts, and a draft is accepted if it is that token. So the text has
the model's own distribution, and the same tokens for the same seed. Drafts are greedy, and for those this accepts as
often as rejection sampling does.
"""

from torch import Tensor

from atom_core.speculation.records import NO_TOKEN


def count_new_tokens(drafts: Tensor, chosen: Tensor) -> Tensor:
    """[requests]: how many of `chosen` [requests, 1 + n] are kept, given `drafts` [requests, n]. The first always is.

    Either may be padded with NO_TOKEN. A row of logits that holds no answer gives that too, and so fails nothing yet:
    the request may end before it, and otherwise it comes first in the next step.
    """
    follows = (drafts == chosen[:, :-1]) & (drafts != NO_TOKEN) & (chosen[:, 1:] != NO_TOKEN)
    return 1 + follows.cumprod(1).sum(1)
