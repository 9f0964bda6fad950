import pytest

from atom_core.hosting.pacing import Pacer


@pytest.mark.parametrize("tokens_per_second", [60, 300, 5000])
def test_steps_settle_near_a_second_while_attention_slows_them(tokens_per_second):
    pacer = Pacer()
    context = 0
    steps = []
    while context < 40 * tokens_per_second:
        tokens = pacer.prompt_tokens(num_decoding=1)
        seconds = 0.05 + tokens / tokens_per_second * (1 + context / (40 * tokens_per_second))
        pacer.observe(tokens, seconds)
        steps.append(seconds)
        context += tokens
    assert max(steps) < 1.5
    assert min(steps[4:]) > 1 - 2 * 16 / tokens_per_second  # the time of a panel, at most


def test_short_prompts_do_not_shrink_the_chunk():
    pacer = Pacer()
    pacer.observe(2048, 4.0)
    pacer.observe(400, 0.8)
    before = pacer.prompt_tokens(1)
    pacer.observe(40, 0.5)
    pacer.observe(3, 5.0)
    assert pacer.prompt_tokens(1) == before > 500


def test_a_prompt_always_gets_its_part_of_a_step():
    pacer = Pacer()
    pacer.observe(64, 100.0)
    assert pacer.prompt_tokens(1) == 32
    assert pacer.prompt_tokens(200) == 200
    assert pacer.prompt_tokens(1, multiple_of=48) == 48


@pytest.mark.parametrize("beside", [0, 1, 5, 20])
def test_a_step_fills_its_last_panel(beside):
    pacer = Pacer()
    pacer.observe(250, 1.0)
    tokens = pacer.prompt_tokens(beside, beside=beside)
    assert (tokens + beside) % 16 == 0
    assert 300 - 16 < tokens <= 300
