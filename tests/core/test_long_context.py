"""Dynamic RoPE and LongRoPE give each request transformers' answer, whatever the context length."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.kernels import features
from atom_core.parallel.groups import Group, Groups
from atom_core.runtime.long_context import cache_salt
from atom_core.speculation.records import NO_TOKEN, Options
from atom_core.standalone.pages import PagePool
from atom_core.standalone.pooled import PooledRunner
from tests.support.core.drafting import Host
from tests.support.models import checkpoints, long_context, reference
from tests.support.models.long_context import CONTEXT, NEW_TOKENS, ORIGINAL, PROMPTS, TEXT

_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}


@pytest.fixture(scope="module", params=["longrope", "dynamic"])
def folder(request, tmp_path_factory):
    return long_context.save(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def runner(folder):
    return Runner(folder, context_length=CONTEXT)


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1, ORIGINAL, ORIGINAL + 1, 100, CONTEXT])
def test_a_prompt_of_any_length(folder, runner, length):
    assert_logits(runner.logits(TEXT[:length]), long_context.logits(folder, TEXT[:length]))


def test_a_longer_context_changes_no_bit_of_a_short_request(folder, runner):
    assert torch.equal(runner.logits(TEXT[:ORIGINAL]), Runner(folder).logits(TEXT[:ORIGINAL]))


def test_a_context_within_the_original_gives_a_host_nothing_to_do(folder):
    assert Runner(folder, context_length=ORIGINAL).model.length_rule is None


def test_the_context_length_is_a_limit(runner):
    with pytest.raises(ValueError, match=f"serves {CONTEXT} tokens.*context_length"):
        runner.logits([*TEXT, 0])


def test_short_growing_and_long_requests_in_one_batch(folder, runner):
    assert runner.generate(PROMPTS, NEW_TOKENS) == [long_context.greedy(folder, ids) for ids in PROMPTS]


def test_longrope_across_the_original_length_is_what_phi_3_generates_with_a_cache(tmp_path):
    folder = long_context.save("longrope", tmp_path)
    tokens = Runner(folder, context_length=CONTEXT).generate([TEXT[:35]], NEW_TOKENS)
    assert tokens == reference.greedy(folder, [TEXT[:35]], NEW_TOKENS)


def test_a_runner_that_cuts_prompts(folder, monkeypatch):
    runner = Runner(folder, context_length=CONTEXT)
    monkeypatch.setattr(runner.model.context, "max_tokens", 13)
    assert_logits(runner.logits(TEXT[:100]), long_context.logits(folder, TEXT[:100]))
    assert runner.generate(PROMPTS, NEW_TOKENS) == [long_context.greedy(folder, ids) for ids in PROMPTS]


@torch.inference_mode()
def test_a_replayed_step_takes_each_chunks_own_frequencies(folder):
    """Steps of one shape, in which the chunks of a short and of a long prompt change places."""
    model = Runner(folder, context_length=CONTEXT).model
    pool = PagePool(model, pages=2, page_size=128)
    lengths = [40, 100]
    expected = [long_context.logits(folder, TEXT[:length]) for length in lengths]
    for start in range(0, 40, 8):
        order = [0, 1] if start % 16 else [1, 0]
        rope_lengths = [model.length_rule.rope_length(length, length) for length in lengths]
        chunks = [Chunk(TEXT[start : start + 8], start, [row], rope_length=rope_lengths[row]) for row in order]
        for row, hidden in zip(order, pool.run(chunks), strict=True):
            assert_logits(model.logits(hidden), expected[row][start : start + 8])


@pytest.mark.parametrize("num_prompt_tokens", [35, 70])
@torch.inference_mode()
def test_a_preempted_request_goes_on_as_before(folder, num_prompt_tokens):
    model = Runner(folder, context_length=CONTEXT).model
    ids = TEXT[:num_prompt_tokens]
    tokens = long_context.greedy(folder, ids)
    text = ids + tokens[:-1]
    rope_length = model.length_rule.rope_length(len(ids), len(text))
    (hidden,) = PagePool(model, pages=1, page_size=128).run([Chunk(text, 0, [0], rope_length=rope_length)])
    logprob = model.logits(hidden[-1:]).log_softmax(-1)[0, tokens[-1]]
    assert_logits(logprob, long_context.logprobs(folder, ids)[-1])


def test_inputs_that_are_pooled_together(folder):
    runner = PooledRunner(folder, torch.float32, Backbone(context_length=CONTEXT))
    with torch.inference_mode():
        states = [long_context.fresh_model(folder).model(torch.tensor([ids])).last_hidden_state[0] for ids in PROMPTS]
    assert_logits(runner(PROMPTS), runner.embeddings(torch.cat(states), list(map(len, PROMPTS))))


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "deepseek-v3", "qwen3.5"])
def test_dynamic_rope_in_other_families(tmp_path, name):
    """Several axes, a RoPE for each kind of layer, MLA, and recurrent layers."""
    checkpoints.save(name, tmp_path)
    config = dict(Config.read(tmp_path).values)
    text_config = config.get("text_config", config)
    rope = text_config["rope_parameters"]
    rope.get("full_attention", rope).update(rope_type="dynamic", factor=4.0)
    text_config["max_position_embeddings"] = ORIGINAL
    checkpoints.edit_config(tmp_path, **config)
    runner = Runner(tmp_path, context_length=CONTEXT)
    for ids in (TEXT[:30], TEXT[:70]):
        assert_logits(runner.logits(ids), long_context.logits(tmp_path, ids))
    assert runner.generate([TEXT[:40]], NEW_TOKENS) == [long_context.greedy(tmp_path, TEXT[:40])]


def test_longrope_computes_a_request_again_in_any_family(tmp_path):
    """transformers does so only for Phi. For a Llama, its answer without a cache is the sound one."""
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": ORIGINAL}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    checkpoints.random_model("rope-dynamic", rope_parameters=rope).save_pretrained(tmp_path)
    text = TEXT[: ORIGINAL - 3]
    (tokens,) = Runner(tmp_path, context_length=CONTEXT).generate([text], 8)
    for token in tokens:
        assert token == long_context.logits(tmp_path, text)[-1].argmax()
        text = [*text, token]


def test_drafts_stop_where_a_request_must_be_computed_again(tmp_path):
    folder = long_context.save("longrope", tmp_path)
    host = Host(folder, Options("draft_model", 3, str(folder)), context_length=128)
    host.start([TEXT[: ORIGINAL - 3], TEXT[:ORIGINAL], TEXT[:3]])
    host.step()
    assert (host.drafts != NO_TOKEN).sum(1).tolist() == [2, 0, 3]


def test_a_draft_model_takes_the_long_factors_for_a_long_request(tmp_path):
    folder = long_context.save("longrope", tmp_path)
    host = Host(folder, Options("draft_model", 3, str(folder)), context_length=128)
    assert host.generate([TEXT[:70]], NEW_TOKENS) == [long_context.greedy(folder, TEXT[:70])]
    assert host.num_accepted == host.num_drafted > 0


def test_drafts_cross_the_original_length_of_dynamic_rope(tmp_path):
    folder = long_context.save("dynamic", tmp_path)
    host = Host(folder, Options("draft_model", 3, str(folder)), context_length=128)
    prompts = [TEXT[:35], TEXT[:55]]
    assert host.generate(prompts, NEW_TOKENS) == [long_context.greedy(folder, ids) for ids in prompts]
    assert host.num_accepted > 0


_SALTS = st.none() | st.text("0149:", min_size=1, max_size=4)


@given(st.sampled_from([4, 9, 49, 94, 490]), _SALTS, st.sampled_from([4, 9, 49, 94, 490]), _SALTS)
def test_no_salt_imitates_another_length(length, salt, other_length, other_salt):
    is_same = (length, salt) == (other_length, other_salt)
    assert (cache_salt(length, salt) == cache_salt(other_length, other_salt)) == is_same


def test_a_gpu_leaves_a_longer_context_to_the_host(folder):
    backbone = Backbone(device=None, context_length=ORIGINAL)
    features.require(features.ON_GPU, backbone.build(Config.read(folder), torch.float32).context.needs)
    model = replace(backbone, context_length=CONTEXT).build(Config.read(folder), torch.float32)
    with pytest.raises(UnsupportedError, match=f"RoPE beyond its original {ORIGINAL} tokens only on a CPU"):
        features.require(features.ON_GPU, model.context.needs)


@pytest.mark.parametrize(
    ("name", "options", "where"),
    [
        ("qwen3-vl", {}, "with images"),
        ("deepseek-v4", {}, "with compressed attention"),
        ("deepseek-v3", {"groups": Groups(pcp=Group(size=2), ep=Group(size=2))}, "under PCP"),
    ],
)
def test_what_cannot_follow_the_length_is_refused_with_a_remedy_that_works(tiny, name, options, where):
    stored = Config.read(tiny(name))
    changes = {"rope_parameters": _DYNAMIC, "max_position_embeddings": ORIGINAL, "compress_rope_theta": 500.0}
    if stored.has("text_config"):
        changes = {"text_config": {**stored.values["text_config"], **changes}}
    config = stored.with_values(changes)
    with pytest.raises(UnsupportedError, match=f"{where}.*at most {ORIGINAL} tokens"):
        Backbone(device=None, context_length=CONTEXT, **options).build(config, torch.float32)
    assert Backbone(device=None, context_length=ORIGINAL, **options).build(config, torch.float32).max_length == ORIGINAL
