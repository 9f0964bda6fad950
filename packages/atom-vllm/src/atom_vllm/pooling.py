"""What vLLM's runner hands a model that embeds or classifies, besides its tokens."""

from typing import Any

from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState


class PoolingState(EncoderOnlyModelState):
    """vLLM's own supplies the token types. This adds where each request ends."""

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        inputs: dict[str, Any] = super().prepare_inputs(input_batch, req_states)
        return inputs | {"sequence_ends": input_batch.query_start_loc[1 : input_batch.num_reqs + 1]}
