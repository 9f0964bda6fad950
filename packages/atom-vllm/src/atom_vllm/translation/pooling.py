"""How the results of a model that embeds or classifies are pooled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.seqwise import pooler_for_classify
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from atom_core.decoding.request import Work
from atom_core.layers.pooling import DenseModules
from atom_core.models.base.language_model import LanguageModel
from atom_vllm.translation import checkpoint


class PoolingRequests:
    """On a CPU: what vLLM's poolers keep for each request."""

    def __init__(self, pooler: Any) -> None:
        self.late_interaction = LateInteractionRunner()
        self._pooler = pooler
        self._params: dict[str, Any] = {}
        self._states: dict[str, Any] = {}

    def add(self, request_id: str, params: Any) -> None:
        self._pooler.get_pooling_updates(params.task).apply(params)
        self.late_interaction.register_request(request_id, params)
        self._params[request_id] = params
        self._states[request_id] = PoolingStates()

    def remove(self, request_id: str) -> None:
        del self._params[request_id], self._states[request_id]

    def pool(self, hidden: Tensor, request_ids: list[str], work: Sequence[Work]) -> list[Tensor | None]:
        """The result of each request whose input ends in this step."""
        params = [self._params[request_id] for request_id in request_ids]
        lengths = [one.request.length for one in work]
        ends = [one.request.num_computed + one.num_tokens for one in work]
        token_ids = None
        if any(one.requires_token_ids for one in params):
            prompts = [torch.from_numpy(one.request.token_ids[: one.request.length]).long() for one in work]
            token_ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
        states = [self._states[request_id] for request_id in request_ids]
        metadata = PoolingMetadata(torch.tensor(lengths), token_ids, token_ids, params, states)
        metadata.build_pooling_cursor(np.array([one.num_tokens for one in work]), torch.tensor(ends), hidden.device)
        # A pooler may keep views of them, and the next step overwrites the core's buffer.
        results = self._pooler(hidden.clone(), metadata)
        is_whole = [end == length for end, length in zip(ends, lengths, strict=True)]
        results = self.late_interaction.postprocess_pooler_output(results, params, request_ids, is_whole)
        return [result if is_done else None for result, is_done in zip(results, is_whole, strict=True)]


class _CutEmbeddings(DispatchPooler):
    """Keeps an embedding's first numbers, unless its request asks for a size of its own."""

    dimensions: int | None = None

    def forward(self, hidden_states: Tensor, pooling_metadata: Any) -> list[Tensor | None]:
        results = list(super().forward(hidden_states, pooling_metadata))
        for index, asked in enumerate(pooling_metadata.pooling_params):
            if asked.task == "embed" and asked.dimensions is None:
                results[index] = results[index][: self.dimensions]
        return results


def build_pooler(vllm_config: Any, core: LanguageModel) -> Any:
    """vLLM's own poolers, with what it does not read from the checkpoint's files."""
    config = vllm_config.model_config.pooler_config
    pooling = checkpoint.source_of(vllm_config.model_config, vllm_config.load_config).pooling(core)
    with set_current_vllm_config(vllm_config):
        activation = pooling.activate if pooling.activation else None
        if pooling.per_token:  # the runner gives it logits
            return DispatchPooler({"token_classify": pooler_for_token_classify(config, act_fn=activation)})
        if core.context.task == "classify":
            pooler = pooler_for_classify(config, classifier=core.classifier, act_fn=activation)
            return DispatchPooler({"classify": pooler})
        pooler = (DispatchPooler if pooling.dimensions is None else _CutEmbeddings).for_embedding(config)
    pooler.dimensions = pooling.dimensions
    if pooling.dense:  # vLLM's own reading of them knows no residual, and passes over any that it fails to load
        dense = DenseModules(core.context, core.hidden_size, pooling.dense).load()
        for of_task in pooler.poolers_by_task.values():
            of_task.head.projector = dense
    return pooler
