"""A request of vLLM's, in the core's terms."""

import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from atom_core.decoding.request import Image, PromptQuery, Request
from atom_core.hosting.audio import features_in
from atom_core.runtime.sampling import TOP, UNUSED, Sampling, ThinkingBudget
from atom_vllm import compat


class Translator:
    """Every rank must be given the same requests in the same order, since those without a seed draw one here."""

    def __init__(self, vllm_config: Any, model: Any) -> None:
        self._config = vllm_config
        self._model = model
        self._seeds = random.Random(vllm_config.model_config.seed)

    def request(self, new: Any, row: int) -> Request:
        """From a `NewRequestData`."""
        params = new.sampling_params
        num_prompt_tokens = len(new.prompt_token_ids)
        max_length = num_prompt_tokens + (params.max_tokens if params else 0)
        request = Request(
            new.prefill_token_ids,
            num_prompt_tokens,
            max_length=min(max_length, self._config.model_config.max_model_len),
            pages=[list(pages) for pages in new.block_ids],
            num_computed=new.num_computed_tokens,
            row=row,
            prompt_queries=self._prompt_queries(new) if params else (),
        )
        if self._model.core.audio_encoder:
            (recording,) = new.mm_features
            request.audio = features_in(recording.data.get_data())
        else:
            request.images = [Image(_spans(feature.mm_position)) for feature in new.mm_features]
        if request.images and self._model.core.position_axes:
            positions = self._model.get_mrope_input_positions(new.prompt_token_ids, new.mm_features)
            request.prompt_positions, request.position_shift = positions
        if params:
            request.sampling = self._sampling(params)
            request.stop_tokens = {params.eos_token_id, *(params.stop_token_ids or ())}
            request.asked = self._asked(params)
        elif second_text := compat.second_text(new.pooling_params, num_prompt_tokens):
            request.token_types = torch.zeros(num_prompt_tokens, dtype=torch.int64)
            request.token_types[second_text.start : second_text.stop] = 1
        return request

    def _sampling(self, params: Any) -> Sampling:
        return Sampling(
            allowed_tokens=params.allowed_token_ids or (),
            logit_bias=params.logit_bias or {},
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            min_tokens=params.min_tokens,
            stop_tokens=list(params.all_stop_token_ids) if params.min_tokens else (),
            bad_words=params.bad_words_token_ids or (),
            thinking_budget=self._thinking_budget(params.thinking_token_budget),
            temperature=params.temperature,
            min_p=params.min_p,
            top_k=max(0, params.top_k),
            top_p=params.top_p,
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            stops_if_forced=params.structured_outputs is not None,
        )

    def _thinking_budget(self, num_tokens: int | None) -> ThinkingBudget | None:
        names = ("reasoning_start_token_ids", "natural_reasoning_end_token_ids", "reasoning_end_token_ids")
        markers = [compat.option(self._config, f"reasoning_config.{name}") for name in names]
        return ThinkingBudget(num_tokens, *markers) if num_tokens is not None and all(markers) else None

    def _asked(self, params: Any) -> NDArray[Any] | None:
        if params.logprob_token_ids:
            return np.array(params.logprob_token_ids)
        return None if params.logprobs is None else self._top(params.logprobs)

    def _top(self, count: int) -> NDArray[Any]:
        return np.full(self._model.core.vocab_size if count < 0 else count, TOP)

    def _prompt_queries(self, new: Any) -> list[PromptQuery]:
        """That for the top tokens has one row, and that for listed tokens has one for each position."""
        params = new.sampling_params
        if len(new.prefill_token_ids) > len(new.prompt_token_ids):  # it has had its answers, and was then preempted
            return []
        first = compat.option(params, "prompt_logprob_start") or 0
        queries = [] if params.prompt_logprobs is None else [PromptQuery(first, self._top(params.prompt_logprobs))]
        listed = compat.option(params, "prompt_logprob_token_ids")
        if listed is not None and new.num_computed_tokens <= first:
            queries.append(PromptQuery(first, np.where(listed < 0, UNUSED, listed)))
        return queries


def _spans(place: Any) -> list[range]:
    return [range(first, last + 1) for first, last in place.extract_embeds_range()]
