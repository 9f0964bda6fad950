"""What takes the place of the output layer in a model that embeds or classifies."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import gguf_of
from atom_core.checkpoint.matrices import claim_matrix, stored_name
from atom_core.checkpoint.plan import Binder, Loadable, plan_load, stored_tensors
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.checkpoint.sentence_transformers.dense import Dense
from atom_core.checkpoint.sentence_transformers.pooling import Mode, apply_activation
from atom_core.checkpoint.token_labels import BASELINE_ID, LABEL_IDS
from atom_core.errors import cannot_load
from atom_core.layers.context import Context
from atom_core.layers.embedding import TABLE
from atom_core.layers.linear import Linear, MergedLinear, apply_loras
from atom_core.layers.norm import LayerNorm
from atom_core.runtime.step import Step


def pool(hidden: Tensor, lengths: Sequence[int], mode: Mode) -> Tensor:
    """float32 [sequences, hidden_size], from the hidden states of sequences that lie end to end."""
    sequences = hidden[: sum(lengths)].split_with_sizes(lengths)
    if mode == "mean":
        return torch.stack([states.mean(0, dtype=torch.float32) for states in sequences])
    return torch.stack([states[0 if mode == "first" else -1] for states in sequences]).float()


class Classifier(nn.Module):
    """Turns pooled hidden states into float32 logits, [sequences, labels]. With LoRAs, it needs `using_loras`."""

    num_labels: int
    mode: Mode | None = None
    """What it reads of an input, if that is not the family's usual."""
    padding_id: int | None = None
    """If it has one, it reads the last token that is not this."""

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


def count_labels(config: Config) -> int:
    """Those of a classifier that has weights of its own."""
    return len(config.section("id2label").values) or config.integer("num_labels", 2)


class LinearClassifier(Classifier):
    """One with weights of its own. With an `activation` it has a dense layer first, which a `norm` may follow."""

    def __init__(
        self,
        config: Config,
        context: Context,
        *,
        bias: bool = True,
        activation: str | None = None,
        dense_bias: bool = True,
        norm: LayerNorm | None = None,
    ) -> None:
        super().__init__()
        hidden_size = config.integer("hidden_size")
        self.context = context
        self.num_labels = count_labels(config)
        self.activation = activation
        self.dense = Linear(hidden_size, hidden_size, bias=dense_bias, min_bits=16) if activation else None
        self.norm = norm
        self.out_proj = Linear(hidden_size, self.num_labels, bias=bias, min_bits=16)

    def forward(self, pooled: Tensor) -> Tensor:
        if self.dense:
            pooled = _project(self.context, pooled, self.dense)
            self._activate(pooled)
        if self.norm:
            self.norm(pooled, pooled)
        return _project(self.context, pooled, self.out_proj)

    def _activate(self, x: Tensor) -> None:
        """In place. The last bit of torch's GELU and SiLU depends on where in the batch a number lies."""
        if self.activation == "gelu":
            self.context.kernels.gelu(x)
        elif self.activation == "silu":
            self.context.kernels.sigmoid_gate(x, x)
        else:
            {"tanh": torch.tanh_, "relu": torch.relu_}[str(self.activation)](x)


class AnswerClassifier(Classifier):
    """Each label's logit is that of a token, less that of any baseline token. `cap` is the output layer's."""

    def __init__(self, config: Config, context: Context, *, tied: bool, cap: float) -> None:
        super().__init__()
        label_ids = config.integers(LABEL_IDS)
        baseline_ids = [config.integer(BASELINE_ID, minimum=0)] if config.has(BASELINE_ID) else []
        vocab_size = config.integer("vocab_size")
        if not label_ids or max(label_ids + baseline_ids) >= vocab_size:
            raise cannot_load(
                f"it is to score the tokens {label_ids + baseline_ids!s:.200}, and has only {vocab_size}",
                "Check that the tokenizer and any LogitScore module are this model's.",
            )
        self.context = context
        self.num_labels = config.integer("num_labels", len(label_ids))
        if self.num_labels != len(label_ids):
            raise config.invalid("num_labels", f"its tokens make {len(label_ids)} labels")
        self._has_baseline = bool(baseline_ids)
        self._cap = cap
        self.rows = _OutputRows(config.integer("hidden_size"), vocab_size, label_ids + baseline_ids, tied)

    def forward(self, pooled: Tensor) -> Tensor:
        logits = _project(self.context, pooled, self.rows)
        if self._cap:
            logits = self._cap * (logits / self._cap).tanh()
        return logits[:, :-1] - logits[:, -1:] if self._has_baseline else logits


class _OutputRows(MergedLinear):
    """Some tokens' rows of the output layer. Every rank keeps them all."""

    def __init__(self, hidden_size: int, vocab_size: int, token_ids: Sequence[int], tied: bool) -> None:
        super().__init__(hidden_size, vocab_size, [range(token, token + 1) for token in token_ids])
        self.min_bits = 16
        self._tied = tied

    def claim(self, claims: Claims, path: str) -> Binder:
        own = "lm_head.weight"
        stem = TABLE if self._tied and not stored_name(claims, own) else own
        stored = claim_matrix(claims, stem, tuple(self.weight.shape), bias=None)

        def bind(fetch: Fetch) -> None:
            (self._stored,) = stored.bind(fetch)

        return bind


class DenseModules(nn.Module):
    """An embedder's, in order. Each has a file of its own, whose header is checked here. With none, nothing changes."""

    def __init__(self, context: Context, hidden_size: int, modules: Sequence[Dense]) -> None:
        super().__init__()
        self._context = context
        self._plans = []
        size = hidden_size
        for dense in modules:
            if dense.in_features != size:
                raise cannot_load(f"{dense.folder} takes {dense.in_features} numbers, and would be given {size}")
            folder = Path(dense.folder)
            self._plans.append(plan_load(_DenseLayer(context, dense), folder, _tensors_in_gguf(folder)))
            size = dense.out_features

    def load(self) -> Self:
        for plan in self._plans:
            plan.bind(self._context.device)
        return self

    def forward(self, embeddings: Tensor) -> Tensor:
        for plan in self._plans:
            embeddings = plan.model(embeddings)
        return embeddings


def _tensors_in_gguf(folder: Path) -> dict[str, StoredTensor] | None:
    """Those of a module of a GGUF model. They lie in the model's own file, under the name of the module's folder."""
    if gguf_of(folder.parent) is None:
        return None
    prefix = f"{folder.name}."
    stored = stored_tensors(folder.parent)
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


class _DenseLayer(Loadable):
    def __init__(self, context: Context, dense: Dense) -> None:
        super().__init__()
        self.kernels = context.kernels
        self._context = context
        self._dense = dense
        self.linear = Linear(dense.in_features, dense.out_features, bias=dense.bias, min_bits=16)
        is_resized = dense.residual and dense.in_features != dense.out_features
        self.residual = Linear(dense.in_features, dense.out_features, min_bits=16) if is_resized else None

    def forward(self, x: Tensor) -> Tensor:
        out = apply_activation(self._dense.activation, _project(self._context, x, self.linear))
        if self._dense.residual:
            out += _project(self._context, x, self.residual) if self.residual else x
        return out.fill_(torch.nan) if self.files.damage() else out


def _project(context: Context, x: Tensor, linear: Linear) -> Tensor:
    out = torch.empty(len(x), linear.local_out_features, dtype=torch.float32, device=x.device)
    context.kernels.linear(out, x, linear.matrices)
    if any(lora.changes(linear) for lora in context.loras):
        apply_loras(context, out, x, [linear])
    # A tanh or a sigmoid would hide an overflow.
    return out.where(out.isfinite(), torch.nan)
