"""Runs the user's logits processors, which are written for the tables of vLLM's own runner."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atom_core.decoding.request import Request
from atom_core.decoding.sampler import Row
from atom_core.hosting import patching

_INTERFACE = "vllm.v1.worker.gpu.sample.logits_processor"


def _table(*shape: int) -> Any:
    """With each name under which vLLM offers a table's memory."""
    values = np.zeros(shape, np.int32)
    tensor = torch.from_numpy(values)
    return SimpleNamespace(np=values, cpu=tensor, gpu=tensor)


class Processors:
    """Those of --logits-processors, and those that are installed as plugins."""

    def __init__(self, vllm_config: Any) -> None:
        model_config = vllm_config.model_config
        max_requests = vllm_config.scheduler_config.max_num_seqs
        self._states = SimpleNamespace(
            device=torch.device("cpu"),
            max_num_reqs=max_requests,
            vocab_size=model_config.get_vocab_size(),
            all_token_ids=_table(max_requests, model_config.max_model_len),
            prompt_len=_table(max_requests),
            prefill_len=_table(max_requests),
            total_len=_table(max_requests),
        )
        self._processors = []
        if patching.exists(build := f"{_INTERFACE}:build_custom_logits_processors"):  # or else they are refused
            pools = model_config.runner_type == "pooling"
            given = model_config.logits_processors or ()
            self._processors = patching.find(build)(vllm_config, self._states, pools, given)

    def add(self, request: Request, sampling_params: Any) -> None:
        """Also tells the request whether any of them changes its scores."""
        if not self._processors:
            return
        self._states.prompt_len.np[request.row] = request.num_prompt_tokens
        self._states.prefill_len.np[request.row] = request.length
        self._states.total_len.np[request.row] = 0
        self._copy_new_tokens(request)
        for processor in self._processors:
            request.has_processor |= processor.add_request(request.row, sampling_params)
            processor.apply_staged_writes()

    def __call__(self, scores: Tensor, rows: Sequence[Row]) -> None:
        lengths = {row.request: row.length for row in rows}
        for request in lengths:
            self._copy_new_tokens(request)
        slots = np.array([request.row for request in lengths], np.int32)
        context = patching.find(f"{_INTERFACE}:LogitsContext")(
            expanded_idx_mapping=torch.tensor([row.request.row for row in rows], dtype=torch.int32),
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.tensor([row.length - row.request.length for row in rows], dtype=torch.int32),
            input_ids=torch.tensor([row.request.token_ids[row.length - 1] for row in rows]),
            pos=torch.tensor([row.length - 1 for row in rows]),
            seq_lens_upper_bound_np=np.array(list(lengths.values()), np.int32),
        )
        for processor in self._processors:
            scores.copy_(processor.apply(scores, context))

    def _copy_new_tokens(self, request: Request) -> None:
        new = slice(self._states.total_len.np[request.row], request.length)
        self._states.all_token_ids.np[request.row, new] = request.token_ids[new]
        self._states.total_len.np[request.row] = request.length
