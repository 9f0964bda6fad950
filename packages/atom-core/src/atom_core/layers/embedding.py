"""The two ends of a language model, each divided among TP ranks by vocabulary."""

import torch
from torch import Tensor

from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.errors import UnsupportedError
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear


class Embedding(ShardedModule):
    """A table of [vocab_size, hidden_size]. Under TP a rank looks up its own ids, and the ranks add their results."""

    def __init__(self, context: Context, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.context = context
        self.vocab_size = vocab_size
        self.rows = context.groups.tp.uneven_share(vocab_size)
        self.weight = declare_weight(vocab_size, hidden_size)

    @property
    def local_fraction(self) -> float:
        return len(self.rows) / self.vocab_size

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "weight", materializer, self.rows)

    def forward(self, out: Tensor, token_ids: Tensor) -> None:
        if len(self.rows) == self.vocab_size:
            self.context.kernels.embed(out, self.weight, token_ids)
        else:
            self.context.kernels.embed_shard(out, self.weight, token_ids, self.rows.start, self.vocab_size)
            self.context.sum_over_tp(out)


class LMHead(Linear):
    """The output layer. A pipeline stage before the last keeps no rows of it."""

    def __init__(self, context: Context, vocab_size: int, hidden_size: int) -> None:
        groups = context.groups
        if groups.is_last_stage and vocab_size < groups.tp.size**2:
            raise UnsupportedError(
                f"ATOM finds a vocabulary of {vocab_size} too small for {groups.tp.size} ranks. Use fewer."
            )
        rows = groups.tp.uneven_share(vocab_size) if groups.is_last_stage else range(0)
        super().__init__(hidden_size, vocab_size, rows=rows, min_bits=8)
        self.context = context
        self.vocab_size = vocab_size

    def local_logits(self, hidden: Tensor) -> Tensor:
        """This rank's columns in float32, padded to the same number on every rank."""
        padded_size = -(-self.vocab_size // self.context.groups.tp.size)
        out = torch.empty(len(hidden), padded_size, dtype=torch.float32, device=hidden.device)
        self.context.kernels.linear(out[:, : self.local_out_features], hidden, [self.matrix])
        return out

    def gather(self, local_logits: Tensor) -> Tensor:
        """[tokens, vocab_size], from every rank's `local_logits`."""
        tp = self.context.groups.tp
        if tp.size == 1:
            return local_logits
        by_rank = local_logits.new_empty(tp.size, *local_logits.shape)
        if tp.channel:
            self.context.kernels.all_gather(by_rank, local_logits, tp.channel)
        else:
            tp.all_gather(by_rank.flatten(0, 1), local_logits)
        return by_rank.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()
