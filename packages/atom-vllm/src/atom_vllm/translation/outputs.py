"""The outcomes of a step, in vLLM's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from atom_core.decoding.request import Outcome

ChecksumsByPage = list[list[dict[int, int]]]
"""Of one request's cache: by rank, then by group of caches, then by the page's number."""


@dataclass
class StepOutput(ModelRunnerOutput):
    """What a runner gives ATOM's scheduler."""

    causes: dict[str, str] = field(default_factory=dict)
    """Why a request must fail, by its id."""
    page_checksums: dict[str, ChecksumsByPage] = field(default_factory=dict)
    """Of each request that a decode server will fetch."""


def new_output(request_ids: list[str], **fields: Any) -> StepOutput:
    """Older releases also want each request's index."""
    if "req_id_to_index" in StepOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {request_id: index for index, request_id in enumerate(request_ids)}
    return StepOutput(request_ids, **fields)


def generated(outcomes: Mapping[str, Outcome]) -> StepOutput:
    """The tokens and logprobs of a step, by request id."""
    output = new_output(
        list(outcomes),
        sampled_token_ids=[outcome.tokens for outcome in outcomes.values()],
        logprobs=_logprobs(list(outcomes.values())),
    )
    for request_id, outcome in outcomes.items():
        for query, answer in outcome.prompt_logprobs:
            if query.asked.ndim == 2:
                output.prompt_token_id_logprobs_dict[request_id] = answer.values[:, 1:].contiguous()
            elif len(answer.ranks):
                output.prompt_logprobs_dict[request_id] = LogprobsTensors(*answer)
    return output


def _logprobs(outcomes: Sequence[Outcome]) -> Any:
    """A row for each token that has any, padded to the widest."""
    rows = [row for outcome in outcomes for row in outcome.logprobs]
    if not rows:
        return None
    shape = (len(rows), max(row.tokens.shape[1] for row in rows))
    tokens = np.zeros(shape, np.int32)
    values = np.full(shape, -np.inf, np.float32)
    for index, row in enumerate(rows):
        tokens[index, : row.tokens.shape[1]] = row.tokens.numpy()
        values[index, : row.tokens.shape[1]] = row.values.numpy()
    ranks = np.concatenate([row.ranks.numpy() for row in rows])
    return LogprobsLists(tokens, values, ranks, [0, *accumulate(len(outcome.logprobs) for outcome in outcomes)])
