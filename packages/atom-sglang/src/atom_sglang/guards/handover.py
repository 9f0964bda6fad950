"""Checks a request to a prefill or a decode server. Only its pages and its first token pass from one to the other."""

from typing import Any

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_disagg

from atom_core.hosting.refusals import unsupported
from atom_sglang.errors import RequestError
from atom_sglang.guards import fields

ADDRESS = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
"""The fields by which a router pairs the two."""
_MOST_TOP_LOGPROBS = 128


def is_expected() -> bool:
    """Whether this is such a server."""
    return bool(get_disagg().disaggregation_mode != "null")


def check_prompt(request: Any) -> None:
    """For one prompt that is no health check."""
    vars(request).update(fields.parse(fields.Handover, request))
    if request.bootstrap_host == FAKE_BOOTSTRAP_HOST:
        raise RequestError(
            f"ATOM keeps the bootstrap_host {FAKE_BOOTSTRAP_HOST} for health checks, since no cache comes from there. "
            "Give the prefill server's."
        )
    for is_asked, what in (
        (request.sampling_params.get("n", 1) > 1, "n above 1"),
        (request.return_hidden_states, "hidden states"),
        (request.return_logprob and request.logprob_start_len not in (None, -1), "a prompt's logprobs"),
        (request.token_ids_logprob, "token_ids_logprob"),
        ((request.top_logprobs_num or 0) > _MOST_TOP_LOGPROBS, f"more than {_MOST_TOP_LOGPROBS} top logprobs"),
        (request.session_params or request.session_id, "sessions"),
    ):
        if is_asked:
            raise RequestError(unsupported(f"{what} with separate prefill and decode", "Ask a server that does both."))
