"""Embeddings and classes with no host, for tests, benchmarks and the `atom` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.sentence_transformers.pooling import declares_pooling
from atom_core.checkpoint.token_labels import stored_overrides
from atom_core.checkpoint.transformers_classes import find_row
from atom_core.decoding.batches import Chunk
from atom_core.layers.pooling import DenseModules, pool
from atom_core.standalone.pages import PagePool


def is_for_pooling(folder: Path) -> bool:
    """Whether a checkpoint says that it embeds or classifies, by its architecture or by its files."""
    return find_row(Config.read(folder)).only_pools or declares_pooling(folder)


class PooledRunner:
    """Runs a checkpoint that embeds or classifies. All the inputs of a call go through in one step."""

    def __init__(self, model: str | Path, dtype: torch.dtype, backbone: Backbone | None = None) -> None:
        folder = locate(model)
        config = Config.read(folder).with_values(stored_overrides(folder))
        self.model = replace(backbone or Backbone(), pools=True).build(config, dtype)
        self.pooling = self.model.pooling_in(folder)
        self._dense = DenseModules(self.model.context, self.model.hidden_size, self.pooling.dense).load()
        plan_load(self.model, folder).bind(self.model.context.device)

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[Sequence[int]], token_types: Sequence[Sequence[int]] | None = None) -> Tensor:
        """In float32, each input's embedding, or its logits if the model has a classifier.

        A classifier of tokens gives a row for each token, with the inputs end to end.
        """
        inputs = [token_ids[: self.pooling.unpadded_length(token_ids)] for token_ids in inputs]
        lengths = [len(token_ids) for token_ids in inputs]
        pages = PagePool(self.model, len(inputs), page_size=max(lengths))
        step, batch = pages.describe([Chunk(token_ids, 0, [page]) for page, token_ids in enumerate(inputs)])
        pages.plan(batch)
        if token_types:
            step = replace(step, token_types=torch.cat([torch.tensor(types) for types in token_types]))
        hidden = self.model(step)
        if self.model.classifier:
            rows = hidden.float() if self.pooling.per_token else pool(hidden, lengths, self.pooling.mode)
            logits: Tensor = self.model.classifier(rows)
            return logits
        return self.embeddings(hidden, lengths)

    def embeddings(self, hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """From the hidden states of inputs that lie end to end."""
        pooled = self._dense(pool(hidden, lengths, self.pooling.mode))
        embeddings = functional.normalize(pooled) if self.pooling.normalize else pooled
        return embeddings[:, : self.pooling.dimensions]
