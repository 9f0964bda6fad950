"""The one model that SGLang sees, whatever the architecture."""

from typing import Any, NoReturn

from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from atom_core.errors import UnsupportedError
from atom_core.layers.causal_lm import CausalLM
from atom_core.runtime.step import Step


class _Logits(LogitsProcessor):
    """SGLang chooses the rows and makes logprobs of them. The core computes them."""

    def _get_logits(self, hidden_states: Tensor, lm_head: CausalLM, *args: Any, **kwargs: Any) -> Tensor:
        return lm_head.logits(hidden_states)


class AtomModel(nn.Module):
    def __init__(self, core: CausalLM, hf_config: Any) -> None:
        super().__init__()
        self.core = core
        self.logits_processor = _Logits(hf_config, skip_all_gather=True)

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        backend = get_attn_backend()
        if not len(input_ids):
            backend.init_forward_metadata(forward_batch)  # which SGLang skips on an idle rank
        hidden = self.core(Step(input_ids, positions, backend.plans, None, forward_batch.global_num_tokens_cpu))
        if forward_batch.capture_hidden_mode.need_capture():
            # The overlap scheduler reads them only after the next step, which overwrites the core's buffer.
            hidden = hidden.clone()
        return self.logits_processor(input_ids, hidden, self.core, forward_batch)

    def load_weights(self, weights: object) -> NoReturn:
        raise UnsupportedError("ATOM does not support updating weights.")
