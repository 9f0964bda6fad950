"""The two ends of a language model, each divided among TP ranks by vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.matrices import claim_matrix, is_quantized, stored_name
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer, shard_parameter
from atom_core.errors import UnsupportedError
from atom_core.kernels.features import Feature
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear

TABLE = "model.embed_tokens.weight"

Allocate = Callable[..., Tensor]
"""Gives float32 memory of the shape that it is called with."""


def rounded_root(size: int, dtype: torch.dtype) -> float:
    """Gemma's factor for embeddings. Its makers round it to the activations' type, and trained with it so."""
    return torch.tensor(size**0.5, dtype=dtype, device="cpu").item()


class Embedding(SelfLoading):
    """A table of [vocab_size, hidden_size]. Under TP a rank looks up its own ids, and the ranks add their results."""

    def __init__(self, context: Context, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.context = context
        self.vocab_size = vocab_size
        self.rows = context.groups.tp.uneven_share(vocab_size)
        self.columns = range(hidden_size)
        self.weight = declare_weight(vocab_size, hidden_size)
        self._stored: LazyMatrix | None = None
        self.quantized: Matrix | None = None
        """This rank's rows of a quantized table, in place of `weight`."""
        self.weight_bytes = 0

    @property
    def local_fraction(self) -> float:
        return len(self.rows) / self.vocab_size

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if not is_quantized(claims, f"{path}.weight"):
            return None
        stored = claim_matrix(claims, f"{path}.weight", tuple(self.weight.shape), bias=None)
        claims.needs[Feature.QUANTIZED_EMBEDDINGS] = "quantized embeddings"

        def bind(fetch: Fetch) -> None:
            (self._stored,) = stored.bind(fetch)

        return bind

    def shard(self, materializer: Materializer) -> None:
        bytes_before = materializer.bytes
        if self._stored:
            self.quantized = materializer.read(self._stored.rows(self.rows.start, self.rows.stop), self.columns)
            del self.weight
        else:
            shard_parameter(self, "weight", materializer, self.rows)
        self.weight_bytes = materializer.bytes - bytes_before

    def forward(self, out: Tensor, token_ids: Tensor) -> None:
        kernels = self.context.kernels
        is_whole = len(self.rows) == self.vocab_size
        if self.quantized:
            kernels.embed_quantized(out, self.quantized, token_ids, self.rows.start, self.vocab_size)
        elif is_whole:
            kernels.embed(out, self.weight, token_ids)
        else:
            kernels.embed_shard(out, self.weight, token_ids, self.rows.start, self.vocab_size)
        if not is_whole:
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
        self._tied_to: list[Embedding] = []  # in a list, or it would become a part of this module
        self._takes_table = False

    def tie(self, embedding: Embedding) -> None:
        """Makes the embeddings this layer's weight, unless the checkpoint has another for it."""
        self.weight = embedding.weight
        self._tied_to = [embedding]

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if not self._tied_to or stored_name(claims, f"{path}.weight") or not is_quantized(claims, TABLE):
            return super().claim(claims, path)

        def bind(fetch: Fetch) -> None:
            self._takes_table = True

        return bind

    def shard(self, materializer: Materializer) -> None:
        """The embeddings come earlier in the model, so they are sharded by now."""
        if not self._takes_table:
            super().shard(materializer)
            return
        (embedding,) = self._tied_to
        assert embedding.quantized
        self.matrix = embedding.quantized
        del self.weight

    def local_logits(self, hidden: Tensor, allocate: Allocate) -> Tensor:
        """This rank's columns, padded to the same number on every rank."""
        out = allocate(len(hidden), -(-self.vocab_size // self.context.groups.tp.size))
        self.context.kernels.linear(out[:, : self.local_out_features], hidden, [self.matrix])
        return out

    def gather(self, local_logits: Tensor, allocate: Allocate) -> Tensor:
        """[tokens, vocab_size], from every rank's `local_logits`."""
        tp = self.context.groups.tp
        if tp.size == 1:
            return local_logits
        num_tokens, width = local_logits.shape
        out = allocate(num_tokens, tp.size, width)

        def through_host() -> None:
            by_rank = local_logits.new_empty(tp.size, num_tokens, width)
            tp.all_gather(by_rank.flatten(0, 1), local_logits)
            out.copy_(by_rank.transpose(0, 1))

        if tp.channel:
            self.context.kernels.all_gather(out.transpose(0, 1), local_logits, tp.channel)
        else:
            self.context.kernels.call(through_host)
        return out.flatten(1)[:, : self.vocab_size]
