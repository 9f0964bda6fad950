"""Drafts change how fast text comes, and nothing else."""

import pytest
import torch

from atom_core import CheckpointError
from atom_core.errors import UnsupportedError
from tests.support import servers
from tests.support.models import checkpoints, eagle, heads, images, letters, reference
from tests.support.vllm.engines import PROMPTS, SERVER_FLAGS, complete, engine, generate, metric, tokens_of

_OPTIONS = {"block_size": 16, "max_num_batched_tokens": 48, "max_num_seqs": 8, "disable_log_stats": False}
_COUNTING = [
    [token % heads.CYCLE for token in range(start, start + length)] for start, length in ((0, 5), (9, 70), (3, 1))
]


def speculating(folder, drafts, method="mtp", lookup=None, **options):
    speculation = {"method": method, "num_speculative_tokens": drafts, **(lookup or {})}
    return engine(folder, speculative_config=speculation, **{"skip_tokenizer_init": True} | _OPTIONS | options)


def acceptance(llm):
    return metric(llm, "vllm:spec_decode_num_accepted_tokens") / metric(llm, "vllm:spec_decode_num_draft_tokens")


def assert_logprobs(llm, folder, prompts, tokens):
    outputs = generate(llm, prompts, temperature=0, max_tokens=tokens, logprobs=0)
    for ids, output in zip(prompts, outputs, strict=True):
        new = output.outputs[0]
        expected = reference.logits(folder, [*ids, *new.token_ids])[len(ids) - 1 : -1].log_softmax(-1).max(-1)
        assert list(new.token_ids) == expected.indices.tolist()
        actual = torch.tensor([row[token].logprob for row, token in zip(new.logprobs, new.token_ids, strict=True)])
        torch.testing.assert_close(actual, expected.values, atol=1e-4, rtol=0)
    return outputs


@pytest.mark.parametrize("drafts", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", heads.NAMES)
def test_each_head(tmp_path, name, drafts):
    folder = heads.WithHead(name).save(tmp_path / name)
    sees = name in checkpoints.SEEING
    with speculating(images.save(folder, tmp_path) if sees else folder, drafts, skip_tokenizer_init=not sees) as llm:
        assert_logprobs(llm, folder, PROMPTS, 12)
        assert metric(llm, "vllm:spec_decode_num_draft_tokens") > 0


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4"])
def test_a_trained_head_is_accepted(tmp_path, name):
    folder = heads.WithHead(name).learn_to_count().save(tmp_path)
    with speculating(folder, 3, max_model_len=128) as llm:
        assert_logprobs(llm, folder, _COUNTING, 58)  # one of them up to the last position
        assert acceptance(llm) > 0.8


def test_partial_acceptance_on_a_hybrid(tmp_path):
    folder = heads.WithHead("qwen3-next").learn_to_count(head_learns_below=17).save(tmp_path)
    with speculating(folder, 3) as llm:
        outputs = assert_logprobs(llm, folder, _COUNTING, 80)
        assert 0.2 < acceptance(llm) < 0.8
        (again,) = assert_logprobs(llm, folder, [_COUNTING[1] + tokens_of(outputs)[1]], 8)
        assert again.num_cached_tokens > 0


def test_sampling_is_as_without_drafts(tmp_path):
    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    warm = {"temperature": 1.5, "top_k": 30}
    seeded = {**warm, "seed": 3, "max_tokens": 40, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    with engine(folder, skip_tokenizer_init=True) as llm:
        expected = tokens_of(generate(llm, _COUNTING, **seeded))
    with speculating(folder, 3, max_num_seqs=48, max_num_batched_tokens=256) as llm:
        assert tokens_of(generate(llm, _COUNTING, **seeded)) == expected
        draws = tokens_of(generate(llm, _COUNTING[:1], **warm, max_tokens=3, n=600, seed=0))
        assert 0.1 < acceptance(llm) < 0.9
    # The first token is drawn with no drafts. The second is verified against one.
    reference.assert_distribution(folder, [*_COUNTING[0], 5], warm, [draw[1] for draw in draws if draw[0] == 5])


def test_a_new_request_that_vllm_would_pad_with_drafts(tmp_path):
    """Its one token joins a decoding batch. Token 0 follows it, which is also what padding would hold."""
    from vllm import SamplingParams

    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    last = [heads.CYCLE - 1]
    with speculating(folder, 3) as llm:
        outputs = {}
        sampling = SamplingParams(temperature=0, max_tokens=12, presence_penalty=1e-6)
        for name, ids in (("running", _COUNTING[0]), ("new", last)):
            llm.llm_engine.add_request(name, {"prompt_token_ids": ids}, sampling)
            for _ in range(2 if name == "running" else 12):
                outputs |= {output.request_id: output for output in llm.llm_engine.step()}
        assert tokens_of([outputs["new"]]) == reference.greedy(folder, [last], 12)


@pytest.mark.slow
def test_data_parallel_ranks_with_split_experts(tmp_path):
    folder = heads.WithHead("deepseek-v3").save(tmp_path)
    speculation = '{"method": "mtp", "num_speculative_tokens": 3}'
    flags = (
        *SERVER_FLAGS,
        "-dp",
        2,
        "--enable-expert-parallel",
        "--api-server-count",
        1,
        "--speculative-config",
        speculation,
    )
    options = {"log": tmp_path / "log", "ready": "Application startup complete", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with servers.server("vllm", folder, *flags, **options) as client:
        assert [complete(client, ids, 12) for ids in PROMPTS] == reference.greedy(folder, PROMPTS, 12)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    folder = heads.WithHead("deepseek-v3").learn_to_count().save(tmp_path)
    with speculating(folder, 3, tensor_parallel_size=2) as llm:
        assert_logprobs(llm, folder, _COUNTING, 20)
        assert acceptance(llm) > 0.8


@pytest.mark.parametrize("name", ["mistral", "qwen3-next"])
def test_ngrams(tiny, name):
    with speculating(tiny(name), 3, "ngram", {"prompt_lookup_min": 1, "prompt_lookup_max": 3}) as llm:
        assert_logprobs(llm, tiny(name), PROMPTS, 100)
        assert 0 < acceptance(llm) < 1


def test_ngrams_with_a_grammar():
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    pattern = r"(red, green, ){3}blue"
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    sampling = SamplingParams(temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(regex=pattern))
    with speculating(reference.REAL_MODEL, 3, "ngram", lookup, skip_tokenizer_init=False) as llm:
        (output,) = llm.generate("red, green, red, green, red, green, red, green, red, green. Again: ", sampling)
        assert output.outputs[0].text == "red, green, " * 3 + "blue"
        assert acceptance(llm) > 0


def speculating_from(target, draft, method=None, drafts=3, **options):
    speculation = {"model": str(draft), "num_speculative_tokens": drafts} | ({"method": method} if method else {})
    return engine(target, speculative_config=speculation, **{"skip_tokenizer_init": True} | _OPTIONS | options)


def assert_through_prefix_hits_and_preemption(llm, folder, prompts):
    """The engine must have 12 blocks."""
    assert_logprobs(llm, folder, prompts[1:2], 8)
    outputs = assert_logprobs(llm, folder, [prompts[1], *[prompts[0], prompts[2]] * 3], 30)
    assert outputs[0].num_cached_tokens > 0
    assert metric(llm, "vllm:num_preemptions") > 0


_TIGHT = {"num_gpu_blocks_override": 12, "max_model_len": 128}


@pytest.mark.every_version
def test_an_eagle3_head(striding):
    target, head = striding
    with speculating_from(target, head, drafts=2, **_TIGHT) as llm:
        assert_through_prefix_hits_and_preemption(llm, target, eagle.STRIDES)
        assert acceptance(llm) > 0.8


@pytest.mark.parametrize("name", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
def test_a_model_accepts_all_of_its_own_drafts(tiny, name):
    with speculating_from(tiny(name), tiny(name), "draft_model", **_TIGHT) as llm:
        if name == "llama":
            assert_through_prefix_hits_and_preemption(llm, tiny(name), PROMPTS[1:])
        else:
            assert_logprobs(llm, tiny(name), PROMPTS[:2], 60)
        assert acceptance(llm) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_prefix_hits_and_preemption(tmp_path, method):
    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    with speculating(folder, 3, method, **_TIGHT) as llm:
        assert_through_prefix_hits_and_preemption(llm, folder, _COUNTING)
        assert acceptance(llm) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("is_fixed", ["0", "1"])
@pytest.mark.parametrize("method", ["eagle3", "draft_model", "ngram"])
def test_two_ranks_with_other_methods(striding, monkeypatch, method, is_fixed):
    monkeypatch.setenv("ATOM_FIXED_DRAFTS", is_fixed)
    target, head = striding
    options = {} if method == "ngram" else {"model": str(head if method == "eagle3" else target)}
    with speculating(target, 2, method, options, tensor_parallel_size=2) as llm:
        assert_logprobs(llm, target, eagle.STRIDES, 28)
        assert is_fixed == "0" or acceptance(llm) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "draft_model"])
def test_a_grammar_with_other_methods(striding, tmp_path, method):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    target, head = striding
    if method == "mtp":
        target = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path / "mtp")
    folder = letters.with_tokenizer(target, tmp_path)
    options = {} if method == "mtp" else {"model": str(head if method == "eagle3" else target)}
    sampling = SamplingParams(
        temperature=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex=letters.PATTERN)
    )
    with speculating(folder, 3, method, options, skip_tokenizer_init=False) as llm:
        outputs = llm.generate([{"prompt_token_ids": _COUNTING[0]}], sampling)
        assert tokens_of(outputs) == [letters.greedy(target, _COUNTING[0])]
        assert acceptance(llm) > 0


def test_a_draft_that_does_not_fit_is_refused_before_loading(tiny, striding):
    with pytest.raises(CheckpointError, match="the target's is 96"), speculating_from(tiny("gpt-oss"), striding[1]):
        pass


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("llama", {}, CheckpointError, "LlamaForCausalLM has no MTP head"),
        ("deepseek-v3", {}, CheckpointError, "it stores no MTP head"),
        ("llama", {"method": "eagle"}, UnsupportedError, "the method eagle"),
        ("llama", {"lookup": {"draft_sample_method": "probabilistic"}}, UnsupportedError, "draft_sample_method"),
    ],
)
def test_refusals(tiny, name, options, error, message):
    with pytest.raises(error, match=message), speculating(tiny(name), 2, **options):
        pass
