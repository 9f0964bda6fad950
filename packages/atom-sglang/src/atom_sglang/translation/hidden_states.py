"""Returns the hidden states of a whole prompt. SGLang alone returns those of the last chunk that it computed."""

from typing import Any


def limit_prefix(original: Any, request: Any, input_len: int) -> int:
    """The radix cache holds no hidden states, so a prompt whose states are wanted takes nothing from it."""
    return 0 if _awaits_prompt(request) else int(original(request, input_len))


def collect(
    original: Any,
    processor: Any,
    *,
    req: Any,
    logits_output: Any,
    hidden_state_offset: int,
    capture_hidden_mode: Any,
    extend_input_len: int,
    store: bool = True,
) -> int:
    """Wraps SGLang's taking of one request's rows from a prefill. `store` says whether the step gave it a token."""
    wants_all = req.return_hidden_states is True
    end: int = original(
        processor,
        req=req,
        logits_output=logits_output,
        hidden_state_offset=hidden_state_offset,
        capture_hidden_mode=capture_hidden_mode,
        extend_input_len=extend_input_len,
        store=store and not wants_all,
    )
    if _awaits_prompt(req):
        rows = vars(req).setdefault("atom_prompt_states", [])
        rows += logits_output.hidden_states[hidden_state_offset:end].tolist()
        # A prompt that was retracted begins again.
        del rows[: -len(req.origin_input_ids)]
        if store:
            req.hidden_states.append(rows)
    elif wants_all and store:
        # After a retraction, or in a mixed step, a prefill yields one more token like any decode.
        req.hidden_states.append(logits_output.hidden_states[end - 1].tolist())
    return end


def _awaits_prompt(request: Any) -> bool:
    return request.return_hidden_states is True and not request.output_ids
