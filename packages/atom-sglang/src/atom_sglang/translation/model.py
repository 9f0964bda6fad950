"""The one model that SGLang sees, whatever the architecture."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NoReturn

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.pooler import EmbeddingPoolerOutput
from sglang.srt.managers.mm_utils import prepare_mm_inputs
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn
from torch.nn import functional

from atom_core.checkpoint.sentence_transformers.pooling import Pooling
from atom_core.errors import UnsupportedError
from atom_core.hosting.images import grids_in
from atom_core.layers.pooling import DenseModules, pool
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import logit_rows
from atom_core.runtime.lora import Lora, LoraRun, one_row_each
from atom_core.runtime.step import Step
from atom_core.speculation.speculator import Speculator
from atom_sglang.translation.attention import query_lengths


class _Logits(LogitsProcessor):
    """SGLang chooses the rows and makes logprobs of them. The core computes them."""

    _row_loras: Sequence[Lora | None] = ()

    def with_loras(
        self, input_ids: Tensor, hidden: Tensor, core: LanguageModel, forward_batch: Any, runs: Sequence[LoraRun]
    ) -> Any:
        """SGLang does not say which rows it has chosen. So each carries the index of its run, in one more column."""
        self._row_loras = [*(run.lora for run in runs), None]
        counts = [run.num_tokens for run in runs]
        indexes = torch.repeat_interleave(torch.tensor([*counts, len(hidden) - sum(counts)]))
        output = self(input_ids, torch.cat([hidden.float(), indexes[:, None]], dim=1), core, forward_batch)
        self._row_loras = ()
        if output.hidden_states is not None:
            output.hidden_states = output.hidden_states[:, :-1].to(hidden.dtype).contiguous()
        return output

    def _get_logits(
        self,
        hidden_states: Tensor,
        lm_head: LanguageModel,
        logits_metadata: Any,
        embedding_bias: None = None,
        use_logits_buffer: bool = True,
    ) -> Tensor:
        if hidden_states.shape[1] > lm_head.hidden_size:
            loras = [self._row_loras[int(index)] for index in hidden_states[:, -1].tolist()]
            with lm_head.using_loras(one_row_each(loras)):
                return lm_head.logits(hidden_states[:, :-1].to(lm_head.context.dtype))
        logits = lm_head.logits(hidden_states)
        # All graphs share this buffer. Otherwise each would keep logits of its own.
        shared: Tensor | None = logits_metadata.next_token_logits_buffer if use_logits_buffer else None
        return shared.copy_(logits) if shared is not None and shared.shape == logits.shape else logits


class _Embedding:
    """Gives text rows as wide as the vision encoder's, so that SGLang can put those among them."""

    def __init__(self, core: LanguageModel) -> None:
        self._core = core
        self.num_embeddings = core.vocab_size

    def __call__(self, token_ids: Tensor) -> Tensor:
        core = self._core
        deepstack_size = len(core.vision_encoder.deepstack) * core.hidden_size if core.vision_encoder else 0
        return functional.pad(core.embed(token_ids), (0, deepstack_size))


class _Pooler:
    """SGLang's own takes a mean through one running sum, in which a NaN would reach every later request."""

    def __init__(self, core: LanguageModel, pooling: Pooling) -> None:
        self._core = core
        self._pooling = pooling
        self._dense = DenseModules(core.context, core.hidden_size, pooling.dense).load()

    def __call__(self, hidden: Tensor, forward_batch: Any, loras: Sequence[LoraRun]) -> Tensor | list[Tensor]:
        if self._pooling.per_token and self._core.classifier:
            lengths = query_lengths(forward_batch)
            with self._core.using_loras(loras):
                logits = self._core.classifier(hidden[: sum(lengths)].float())
            return list(self._pooling.activate(logits).split_with_sizes(lengths))
        with self._core.using_loras(one_row_each([run.lora for run in loras])):
            return self._pooled(hidden, forward_batch)

    def _pooled(self, hidden: Tensor, forward_batch: Any) -> Tensor | list[Tensor]:
        pooled = pool(hidden, query_lengths(forward_batch), self._pooling.mode)
        if self._core.classifier:
            scores = self._pooling.activate(self._core.classifier(pooled))
            # In the forms that SGLang's own decoders and cross-encoders give.
            return scores if self._core.is_causal else scores.squeeze(-1)
        pooled = self._dense(pooled)
        if forward_batch.dimensions is None:
            return self._normalized(pooled)
        return [self._normalized(row[:size]) for row, size in zip(pooled, forward_batch.dimensions, strict=True)]

    def _normalized(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings, dim=-1) if self._pooling.normalize else embeddings


class AtomModel(nn.Module):
    """Turns SGLang's `ForwardBatch` into a `Step` for the core's model."""

    def __init__(self, core: LanguageModel, hf_config: Any, pooling: Pooling | None) -> None:
        super().__init__()
        self.core = core
        self.logits_processor = _Logits(hf_config, skip_all_gather=True)
        prompt_logprobs = self.logits_processor.input_logprob_processor
        prompt_logprobs.enable_logprobs_chunk = True
        prompt_logprobs.logprobs_chunk_size = min(prompt_logprobs.logprobs_chunk_size, logit_rows(core.vocab_size))
        self.pooler = pooling and _Pooler(core, pooling)
        self.lora_runs: Sequence[LoraRun] = ()
        """Of the next step. The LoRA manager sets them."""
        self.speculator: Speculator | None = None
        """The loader sets it."""

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, get_embedding: bool = False) -> Any:
        backend = get_attn_backend()
        if not len(input_ids):
            backend.init_forward_metadata(forward_batch)  # which SGLang skips on an idle rank
        positions = self.positions_of(forward_batch)
        embeddings, deepstack = self._with_images(input_ids, forward_batch)
        across_dp = forward_batch.global_num_tokens_cpu
        step = Step(
            input_ids,
            positions,
            backend.plans,
            embeddings,
            across_dp,
            deepstack=deepstack,
            loras=self.lora_runs,
            rope_runs=backend.rope_runs,
        )
        if not self.core.is_causal:
            sequence_ends = torch.tensor(query_lengths(forward_batch), dtype=torch.int64).cumsum(0)
            step = replace(step, sequence_ends=sequence_ends, token_types=forward_batch.token_type_ids)
        if self._reads_only_last_tokens(forward_batch):
            step = replace(step, wanted=[end - 1 for end in accumulate(query_lengths(forward_batch))])
        hidden = self.core(step)
        self.latest = step, hidden
        if self.pooler:
            return EmbeddingPoolerOutput(self.pooler(hidden, forward_batch, self.lora_runs))
        if any(run.lora and run.lora.changes(self.core.lm_head) for run in self.lora_runs):
            return self.logits_processor.with_loras(input_ids, hidden, self.core, forward_batch, self.lora_runs)
        if forward_batch.capture_hidden_mode.need_capture():
            # The overlap scheduler reads them only after the next step, which overwrites the core's buffer.
            hidden = hidden.clone()
        return self.logits_processor(input_ids, hidden, self.core, forward_batch)

    def _reads_only_last_tokens(self, forward_batch: Any) -> bool:
        reads_more = forward_batch.return_logprob or forward_batch.capture_hidden_mode.need_capture()
        return forward_batch.forward_mode.is_extend() and not (reads_more or self.pooler or self.speculator)

    def positions_of(self, forward_batch: Any) -> Tensor:
        has_axes = self.core.position_axes and forward_batch.mrope_positions is not None
        positions: Tensor = forward_batch.mrope_positions if has_axes else forward_batch.positions
        return positions

    def _with_images(self, input_ids: Tensor, forward_batch: Any) -> tuple[Tensor | None, Tensor | None]:
        """`Step.embeddings` and `Step.deepstack`."""
        if not (
            self.core.vision_encoder and forward_batch.forward_mode.is_extend() and forward_batch.contains_mm_inputs()
        ):
            return None, None
        is_image = input_ids >= self.core.vocab_size  # which has its hash in place of its tokens, until the next call
        with self.core.using_loras(self.lora_runs):
            embeddings = prepare_mm_inputs(input_ids, forward_batch, self, {}, self)
        if self.core.token_under_images is not None:
            input_ids.masked_fill_(is_image, self.core.token_under_images)
        return self.core.split_embeddings(embeddings)

    def get_input_embeddings(self) -> "_Embedding":
        return _Embedding(self.core)

    def get_image_feature(self, items: list[Any]) -> Tensor:
        assert self.core.vision_encoder
        encode = self.core.vision_encoder
        return torch.cat(
            [image for item in items for image in encode(item.feature, grids_in(item.model_specific_data))]
        )

    def pad_input_ids(self, input_ids: Any, mm_inputs: Any) -> Any:
        """Puts each image's hash where its tokens are, so that the radix cache tells images apart."""
        if encoder := self.core.audio_encoder:  # so that SGLang gives the recording slots
            return input_ids[:1] * encoder.window.length + input_ids
        padded = copy.copy(input_ids)
        for item in mm_inputs.mm_items:
            for first, last in item.offsets:
                for position in range(first, last + 1):
                    padded[position] = item.pad_value
        return padded

    def load_weights(self, weights: object) -> NoReturn:
        raise UnsupportedError("ATOM does not support updating weights. Restart the server on the new checkpoint.")
