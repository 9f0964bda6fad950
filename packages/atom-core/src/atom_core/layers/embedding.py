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
from atom_core.layers.linear import Linear, apply_loras
from atom_core.layers.lora import low_rank_updates, replacements

TABLE = "model.embed_tokens.weight"
ABSENT_LOGIT = -1e4
"""Of a token that a request's model lacks. Its probability is 0, where an infinity would count as a fault."""

Allocate = Callable[..., Tensor]
"""Gives float32 memory of the shape that it is called with."""


def rounded_root(size: int, dtype: torch.dtype) -> float:
    """Gemma's factor for embeddings. Its makers round it to the activations' type, and trained with it so."""
    return torch.tensor(size**0.5, dtype=dtype, device="cpu").item()


def _stored_rows(context: Context, tokens: range, vocab_size: int) -> range:
    """Those of these tokens that the checkpoint has."""
    num_stored = vocab_size - context.num_new_tokens
    return range(min(tokens.start, num_stored), min(tokens.stop, num_stored))


class Embedding(SelfLoading):
    """A table of [vocab_size, hidden_size]. Under TP a rank looks up its own ids, and the ranks add their results."""

    def __init__(self, context: Context, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.context = context
        self.vocab_size = vocab_size
        self.tokens = context.groups.tp.uneven_share(vocab_size)
        self.rows = _stored_rows(context, self.tokens, vocab_size)
        self.columns = range(hidden_size)
        self.weight = declare_weight(vocab_size - context.num_new_tokens, hidden_size)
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
        if self.context.loras:
            self._apply_loras(out, token_ids)
        if not is_whole:
            self.context.sum_over_tp(out)

    def _apply_loras(self, out: Tensor, token_ids: Tensor) -> None:
        context = self.context
        token_loras = context.buffers.token_loras(len(out))
        for lora, replacement in replacements(context, self):
            assert replacement.row_of_token is not None
            rows = context.buffers.named("lora_rows", torch.int32)(len(out), 1)
            context.kernels.embed(rows, replacement.row_of_token, token_ids)
            context.kernels.replace_rows(out, replacement.weight, token_loras, lora, rows[:, 0])
        for update in low_rank_updates(context, self):
            table = context.loras[update.lora].latent_tables[self]
            latents = context.buffers.named("lora_input")(len(out), table.shape[1])
            context.kernels.embed_shard(latents, table, token_ids, self.tokens.start, self.vocab_size)
            context.kernels.add_low_rank(out, latents, token_loras, [update])


class LMHead(Linear):
    """The output layer. A pipeline stage before the last keeps no rows of it."""

    def __init__(self, context: Context, vocab_size: int, hidden_size: int) -> None:
        groups = context.groups
        if groups.is_last_stage and vocab_size < groups.tp.size**2:
            raise UnsupportedError(
                f"ATOM finds a vocabulary of {vocab_size} too small for {groups.tp.size} ranks. Use fewer."
            )
        tokens = groups.tp.uneven_share(vocab_size) if groups.is_last_stage else range(0)
        rows = _stored_rows(context, tokens, vocab_size)
        super().__init__(hidden_size, vocab_size - context.num_new_tokens, rows=rows, min_bits=8)
        self.tokens = tokens
        self.local_out_features = len(tokens)
        self._absent: list[Matrix] = []
        if num_absent := len(tokens) - len(rows):
            zeros = torch.zeros(num_absent, hidden_size, dtype=context.dtype, device=context.device)
            self._absent = [Matrix(zeros, zeros.new_full((num_absent,), ABSENT_LOGIT, dtype=torch.float32))]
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
        own = out[:, : self.local_out_features]
        self.context.kernels.linear(own, hidden, [self.matrix, *self._absent])
        if self.context.loras:
            # A buffer has one piece of memory for each shape, and `out` has taken the plain one.
            apply_loras(self.context, own, hidden, [self], lambda rows, width: allocate(rows, 1, width)[:, 0])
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
