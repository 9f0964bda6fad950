"""What vLLM's runner hands a model that embeds or classifies, and how its results are pooled."""

from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.seqwise import pooler_for_classify
from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState

from atom_core.models.base.language_model import LanguageModel
from atom_vllm.translation import checkpoint


class PoolingState(EncoderOnlyModelState):
    """vLLM's own supplies the token types. This adds where each request ends."""

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        inputs: dict[str, Any] = super().prepare_inputs(input_batch, req_states)
        return inputs | {"sequence_ends": input_batch.query_start_loc[1 : input_batch.num_reqs + 1]}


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
        if core.context.task == "classify":
            activation = pooling.activate if pooling.activation else None
            pooler = pooler_for_classify(config, classifier=core.classifier, act_fn=activation)
            return DispatchPooler({"classify": pooler})
        if pooling.dimensions is None:
            return DispatchPooler.for_embedding(config)
        pooler = _CutEmbeddings.for_embedding(config)
    pooler.dimensions = pooling.dimensions
    return pooler
