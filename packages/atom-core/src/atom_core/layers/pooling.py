"""What takes the place of the output layer in a model that embeds or classifies."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sentence_transformers.pooling import Mode
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear
from atom_core.runtime.step import Step


def pool(hidden: Tensor, lengths: Sequence[int], mode: Mode) -> Tensor:
    """float32 [sequences, hidden_size], from the hidden states of sequences that lie end to end."""
    sequences = hidden[: sum(lengths)].split_with_sizes(lengths)
    if mode == "mean":
        return torch.stack([states.mean(0, dtype=torch.float32) for states in sequences])
    return torch.stack([states[0 if mode == "first" else -1] for states in sequences]).float()


class Classifier(nn.Module):
    """A logit for each label. An encoder's `has_dense` layer first, with a tanh, and a bias in both.

    A decoder's reads the last token that is not padding.
    """

    def __init__(self, config: Config, context: Context, *, has_dense: bool) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        num_labels = len(config.section("id2label").values) or config.integer("num_labels", 2)
        self.context = context
        self.num_labels = num_labels
        skips_padding = not has_dense and config.has("pad_token_id")
        self.padding_id = config.integer("pad_token_id", minimum=-1) if skips_padding else None
        self.dense = Linear(hidden_size, hidden_size, bias=True, min_bits=16) if has_dense else None
        self.out_proj = Linear(hidden_size, num_labels, bias=has_dense, min_bits=16)

    def forward(self, pooled: Tensor) -> Tensor:
        """float32 [sequences, labels]."""
        if self.dense:
            pooled = self._project(pooled, self.dense).tanh()
        return self._project(pooled, self.out_proj)

    def pass_over_padding(self, hidden: Tensor, step: Step) -> None:
        """In a step of whole inputs, gives each one's last row the hidden state of its last token that is not padding.

        A causal model has no need of this: its inputs lose that padding beforehand, and may then come in chunks.
        """
        if self.padding_id is None:
            return
        assert step.sequence_ends is not None
        token_ids = step.token_ids.tolist()
        for start, end in itertools.pairwise([0, *step.sequence_ends.tolist()]):
            last = next((row for row in reversed(range(start, end)) if token_ids[row] != self.padding_id), start)
            if last < end - 1:
                hidden[end - 1] = hidden[last]

    def _project(self, x: Tensor, linear: Linear) -> Tensor:
        out = torch.empty(len(x), linear.out_features, dtype=torch.float32, device=x.device)
        self.context.kernels.linear(out, x, linear.matrices)
        # A tanh or a sigmoid would hide an overflow.
        return out.where(out.isfinite(), torch.nan)
