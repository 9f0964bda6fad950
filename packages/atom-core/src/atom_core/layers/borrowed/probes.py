"""Learns what a model of transformers' needs, and whether ATOM may run it, by running it."""

from typing import Any

import torch
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.kernels.reference.attention import attend
from atom_core.layers.borrowed.attention import IMPLEMENTATION, Call, attending

_TOKENS = 12
_SHUFFLED = [11, 2, 7, 5, 9]
# Of a token's length. In 16 bits two orders of summing already differ by a few hundredths.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.03}


def run(model: Any, token_ids: Tensor, positions: Tensor) -> Any:
    """The decoder's output for one row of tokens."""
    return model.get_decoder()(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)


def attention_calls(outline: Any) -> list[Call]:
    """Those of one pass through a model that has no weights."""
    calls = []

    def note(call: Call) -> Tensor:
        calls.append(call)
        return call.queries.new_empty(*call.queries.shape[:2], call.values.shape[2])

    token_ids = torch.zeros(2, dtype=torch.int64, device="meta")
    with attending(note), torch.no_grad():
        run(outline, token_ids, token_ids)
    return calls


def windows(config: Any, calls: list[Call]) -> list[int | None]:
    """Of each layer. transformers goes by the config to make its masks, and most models also name the window."""
    window = getattr(config, "sliding_window", None) or None
    usual_kind = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual_kind] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of the kind {min(others)}")
    if len(calls) != len(kinds):
        raise UnsupportedError(f"{len(calls)} of its {len(kinds)} layers use transformers' attention interface")
    by_layer = [window if kind == "sliding_attention" else None for kind in kinds]
    if any((call.options.get("sliding_window", own) or None) != own for call, own in zip(calls, by_layer, strict=True)):
        raise UnsupportedError("its layers have other windows than its config gives them")
    return by_layer


@torch.no_grad()
def check_independence(model: Any, layer_windows: list[int | None]) -> None:
    """Raises unless a token's result depends only on its id, its position and what it attends to.

    A short prompt goes through transformers' own attention. Then a few of its tokens go through again, out of order,
    and attend to the prompt's keys. A convolution, a bias by distance or a position that is counted shows there.
    """
    vocab_size = model.config.get_text_config().vocab_size
    token_ids = torch.randint(vocab_size // 2, (_TOKENS,), generator=torch.Generator().manual_seed(0))
    model.set_attn_implementation("eager")
    expected = run(model, token_ids, torch.arange(_TOKENS)).last_hidden_state[0, _SHUFFLED].float()
    model.set_attn_implementation(IMPLEMENTATION)
    whole_prompt: dict[int, Call] = {}

    def hidden_states(positions: Tensor) -> Tensor:
        def to_the_prompt(call: Call) -> Tensor:
            seen = whole_prompt.setdefault(call.layer, call)
            distances = positions[:, None] - torch.arange(_TOKENS)
            visible = (distances >= 0) & (distances < (layer_windows[call.layer] or _TOKENS))
            out = attend(call.queries, seen.keys, seen.values, visible, call.scale, call.sinks, call.soft_cap)
            return out.to(call.queries.dtype)

        with attending(to_the_prompt):
            hidden: Tensor = run(model, token_ids[positions], positions).last_hidden_state[0]
        return hidden

    hidden_states(torch.arange(_TOKENS))
    actual = hidden_states(torch.tensor(_SHUFFLED))
    # The median, since rounding may send one token to another expert.
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()
    if not error <= _TOLERANCES[actual.dtype]:
        raise UnsupportedError(f"on ATOM's attention it differs from transformers' own by {error:.1%}")
