"""Drafts change how fast text comes, and nothing else.

The hosts count drafts differently, so the bounds on acceptance differ.
"""

import pytest

from atom_core import CheckpointError
from atom_core.errors import UnsupportedError
from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    PROMPTS,
    SHORT_PROMPTS,
    assert_like_transformers,
    assert_tokens,
    logprobs_after,
)
from tests.support.hosts.interface import Drafts, tokens_of
from tests.support.marks import slow_except
from tests.support.models import (
    checkpoints,
    eagle,
    heads,
    images,
    letters,
    reference,
)
from tests.support.models.checkpoints import prompt
from tests.support.models.heads import COUNTING
from tests.support.models.reference import REAL_MODEL

_STEPS = per_host(vllm={"step_tokens": 48, "page_size": 16}, sglang={"step_tokens": 64})
_TIGHT = {
    "context_length": 128,
    "vllm": {"num_gpu_blocks_override": 12},
    "sglang": {"max_total_tokens": 200, "schedule_conservativeness": 0.05},
}
_SHORT_NGRAMS = {"speculative_config": {"prompt_lookup_min": 1, "prompt_lookup_max": 3}}


def speculating(folder, drafts, **options):
    return host.engine(folder, drafts=drafts, **_STEPS | options)


def speculating_with_head(folder, tmp_path, count=3, **options):
    """A model that sees needs its processor. SGLang takes EAGLE, like NEXTN, to mean the model's own head."""
    sees = folder.name in checkpoints.SEEING
    served = images.save(folder, tmp_path) if sees else folder
    return speculating(
        served, Drafts("mtp", count), tokenizer=sees, sglang={"speculative_algorithm": "EAGLE"}, **options
    )


def assert_greedy(llm, folder, prompts, max_tokens):
    """Each token is transformers' likeliest, and has its logprob. Returns the outputs."""
    outputs = llm.generate(prompts, max_tokens, logprobs=0)
    for ids, output in zip(prompts, outputs, strict=True):
        expected = logprobs_after(folder, ids, output.tokens).max(-1)
        assert len(output.tokens) == max_tokens
        assert output.tokens == expected.indices.tolist()
        assert output.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
    return outputs


def assert_through_prefix_hits(llm, folder, prompts):
    """For a tight engine, which vLLM must then preempt. The second prompt is the long one."""
    assert_greedy(llm, folder, prompts[1:2], 8)
    before = llm.counts()
    outputs = assert_greedy(llm, folder, [prompts[1], *[prompts[0], prompts[2]] * 3], 30)
    assert outputs[0].num_cached_tokens > 0
    if HOST == "vllm":
        assert (llm.counts() - before).preemptions > 0


def source_of(method, striding, tmp_path):
    """A target, its two drafts for each step, and prompts on which those are mostly right."""
    if method == "mtp":
        return heads.WithHead("glm4-moe").learn_to_count().save(tmp_path / "mtp"), Drafts(method, 2), COUNTING
    target, head = striding
    model = {"eagle3": head, "draft_model": target, "ngram": None}[method]
    return target, Drafts(method, 2, model), eagle.STRIDES


@pytest.mark.slow_on("sglang")
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", heads.NAMES)
def test_each_head(tmp_path, name, count):
    folder = heads.WithHead(name).save(tmp_path / name)
    with speculating_with_head(folder, tmp_path, count) as llm:
        assert_greedy(llm, folder, SHORT_PROMPTS, 12)
        assert llm.counts().drafted > 0


@pytest.mark.slow_on("sglang")
@pytest.mark.parametrize(
    ("name", "tp"),
    [
        *(
            pytest.param(name, 1, marks=() if name in ("deepseek-v3", "deepseek-v4") else pytest.mark.slow)
            for name in heads.NAMES
        ),
        pytest.param("deepseek-v3", 2, marks=pytest.mark.slow),
    ],
)
def test_a_trained_head_is_accepted(tmp_path, name, tp):
    folder = heads.WithHead(name).learn_to_count().save(tmp_path / name)
    with speculating_with_head(folder, tmp_path, tp=tp, vllm={"max_model_len": 128}) as llm:
        # In vLLM, one of them runs up to the last position.
        assert_greedy(llm, folder, COUNTING, per_host(vllm=58, sglang=31))
        is_sparse = name in ("deepseek-v32", "glm-dsa")
        assert llm.counts().acceptance > per_host(vllm=2 / 3 if is_sparse else 0.8, sglang=2 / 3)
        assert_tokens(llm, folder, per_host(vllm=SHORT_PROMPTS, sglang=PROMPTS), 12)


@pytest.mark.parametrize(
    ("name", "is_fixed"),
    [
        pytest.param("glm4-moe", True, marks=pytest.mark.every_version),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("qwen3-next", "deepseek-v4")),
    ],
)
def test_a_head_drafts_with_no_flag(tmp_path, monkeypatch, name, is_fixed):
    monkeypatch.setenv("ATOM_FIXED_DRAFTS", str(int(is_fixed)))
    folder = heads.WithHead(name).learn_to_count().save(tmp_path / name)
    with speculating(letters.with_tokenizer(folder, tmp_path), None, tokenizer=True) as llm:
        assert llm.has_drafter
        assert_greedy(llm, folder, COUNTING, 40)
        assert_like_transformers(llm, folder, PROMPTS, 12, min_cached=0)
        outputs = llm.generate(COUNTING[:2], 30, regex=letters.PATTERN)
        assert tokens_of(outputs) == [letters.greedy(folder, ids) for ids in COUNTING[:2]]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"vllm": {"pipeline_parallel_size": 2}}, marks=pytest.mark.only_on("vllm"), id="PP"),
        pytest.param({"sglang": {"enable_mixed_chunk": True}}, marks=pytest.mark.only_on("sglang"), id="mixed"),
    ],
)
def test_a_head_is_left_out_where_it_cannot_draft(tmp_path, options):
    folder = heads.WithHead("glm4-moe").save(tmp_path)
    with host.engine(folder, **options) as llm:
        assert_tokens(llm, folder, SHORT_PROMPTS, 8)


@pytest.mark.every_version_on("sglang")
def test_partial_acceptance_on_a_hybrid(tmp_path):
    folder = heads.WithHead("qwen3-next").learn_to_count(head_learns_below=17).save(tmp_path)
    with speculating(folder, Drafts("mtp")) as llm:
        outputs = assert_greedy(llm, folder, COUNTING, 80)
        assert 0.2 < llm.counts().acceptance < 0.8
        (continued,) = assert_greedy(llm, folder, [COUNTING[1] + outputs[1].tokens + [3, 4]], 8)
        assert continued.num_cached_tokens > 70


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("eagle3", marks=pytest.mark.every_version_on("vllm")),
        *(pytest.param(method, marks=pytest.mark.slow_on("vllm")) for method in ("mtp", "draft_model", "ngram")),
    ],
)
def test_prefix_hits_preemption_and_a_grammar(striding, tmp_path, method, tp):
    target, drafts, prompts = source_of(method, striding, tmp_path)
    options = dict(_TIGHT)
    if (method, tp) == ("eagle3", 1):  # vLLM tells the method from the head's config
        options["vllm"] = _TIGHT["vllm"] | {"speculative_config": {"method": None}}
    with speculating(letters.with_tokenizer(target, tmp_path), drafts, tokenizer=True, tp=tp, **options) as llm:
        assert_like_transformers(llm, target, prompts, 12, min_cached=per_host(vllm=48, sglang=64))
        before = llm.counts()
        assert_through_prefix_hits(llm, target, prompts)
        assert (llm.counts() - before).acceptance > per_host(vllm=0.8, sglang=0.4)

        before = llm.counts()
        assert_tokens(llm, target, [prompts[1][start : start + 14] for start in range(7)], 50)
        assert (llm.counts() - before).preemptions > 0
        assert (llm.counts() - before).acceptance > 0.6

        before = llm.counts()
        outputs = llm.generate(prompts[:2], 30, regex=letters.PATTERN)
        assert tokens_of(outputs) == [letters.greedy(target, ids) for ids in prompts[:2]]
        assert (llm.counts() - before).accepted > 0


@pytest.mark.slow_on("sglang")
@pytest.mark.parametrize("name", slow_except(["llama"], ["llama", "mistral"]))
def test_a_model_accepts_all_of_its_own_drafts(tiny, name):
    with speculating(tiny(name), Drafts("draft_model", model=tiny(name)), **_TIGHT) as llm:
        if name == "llama":
            assert_through_prefix_hits(llm, tiny(name), SHORT_PROMPTS[1:])
        else:
            assert_greedy(llm, tiny(name), SHORT_PROMPTS[:2], 60)
        assert llm.counts().acceptance > per_host(vllm=0.98, sglang=0.8)


@pytest.mark.slow_on("sglang")
@pytest.mark.parametrize("name", slow_except(["mistral", "qwen3-next"], ["mistral", "qwen3-next", "gpt-oss"]))
def test_ngrams_beside_each_kind_of_cache(tiny, name):
    pages = {"page_size": 16} if name == "gpt-oss" else {}
    with speculating(tiny(name), Drafts("ngram"), vllm=_SHORT_NGRAMS, **pages) as llm:
        assert_greedy(llm, tiny(name), PROMPTS, per_host(vllm=100, sglang=90))
        assert llm.counts().acceptance < 1
        if HOST == "vllm" or name != "qwen3-next":  # there, none of SGLang's drafts happens to be right
            assert llm.counts().accepted > 0


@pytest.mark.slow_on("sglang")
def test_ngrams_with_a_grammar_on_the_real_model():
    ids = reference.tokenizer().encode("red, green, " * 4 + "red, green. Again: ")
    with speculating(REAL_MODEL, Drafts("ngram"), tokenizer=True, vllm=_SHORT_NGRAMS) as llm:
        (output,) = llm.generate([ids], 60, regex=r"(red, green, ){3}blue")
        assert output.text == "red, green, " * 3 + "blue"
        assert llm.counts().accepted > 0


@pytest.mark.slow_on("sglang")
def test_adaptive_drafts_change_no_token(tiny, monkeypatch):
    monkeypatch.delenv("ATOM_FIXED_DRAFTS")
    with host.engine(tiny("llama"), drafts=Drafts("ngram", 4), vllm=_SHORT_NGRAMS) as llm:
        assert_tokens(llm, tiny("llama"), [prompt(6, seed) * 4 for seed in range(3)], 80)
        assert llm.counts().drafted > 0


@pytest.mark.parametrize(
    ("method", "tp"),
    [
        pytest.param("eagle3", 1, marks=pytest.mark.slow_on("vllm")),
        *(pytest.param(method, 2, marks=pytest.mark.slow) for method in ("eagle3", "draft_model", "ngram")),
    ],
)
def test_drafts_that_come_and_go(striding, tmp_path, monkeypatch, method, tp):
    monkeypatch.delenv("ATOM_FIXED_DRAFTS")
    target, drafts, prompts = source_of(method, striding, tmp_path)
    with speculating(target, drafts._replace(count=3), tp=tp) as llm:
        assert_tokens(llm, target, prompts, 28)
        if method == "eagle3":
            assert llm.counts().accepted > 0  # it tries drafts before it can tell whether they pay
        assert_like_transformers(llm, target, prompts, 28, min_cached=per_host(vllm=48, sglang=64))


@pytest.mark.every_version_on("sglang")
def test_sampling_is_as_without_drafts(tmp_path, monkeypatch):
    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    warm = {"temperature": 1.5, "top_k": 30}
    seeded = [
        {"seed": 3},
        {"seed": 3, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
        {"seed": 4, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    ]
    reports = {"logprobs": 2} | per_host(vllm={}, sglang={"logprob_token_ids": [1, 5]})

    def answers(llm):
        outputs = [
            output for sampling in seeded for output in llm.generate(COUNTING, 40, **warm, **reports, **sampling)
        ]
        logprobs = [value for output in outputs for row in output.top_logprobs for value in row.values()]
        if HOST == "sglang":
            rows = [row for output in outputs for row in output.native["meta_info"]["output_token_ids_logprobs"]]
            logprobs += [logprob for row in rows for logprob, *_ in row]
        return tokens_of(outputs), logprobs

    with monkeypatch.context() as plain:
        plain.setenv("ATOM_DRAFTS", "0")
        with host.engine(folder) as llm:
            expected_tokens, expected_logprobs = answers(llm)
    with speculating(folder, Drafts("mtp"), vllm={"max_num_seqs": 48, "max_num_batched_tokens": 256}) as llm:
        tokens, logprobs = answers(llm)
        before = llm.counts()
        draws = tokens_of(llm.generate(COUNTING[:1], 3, **warm, n=600, seed=0))
        assert (llm.counts() - before).acceptance > 0.1 / 3
        assert 0.1 < llm.counts().acceptance < 0.9
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    # The first token is drawn with no drafts. The second is verified against one.
    reference.assert_distribution(folder, [*COUNTING[0], 5], warm, [draw[1] for draw in draws if draw[0] == 5])


def test_a_draft_that_does_not_fit_is_refused_before_loading(tiny, striding):
    drafts = Drafts("eagle3", model=striding[1])
    refused = pytest.raises(CheckpointError, match="the target's is 96")
    with refused, speculating(tiny("gpt-oss"), drafts, vllm={"speculative_config": {"method": None}}):
        pass


@pytest.mark.parametrize(
    ("name", "message"), [("llama", "LlamaForCausalLM has no MTP head"), ("deepseek-v3", "it stores no MTP head")]
)
def test_a_missing_head_is_named(tiny, name, message):
    with pytest.raises(CheckpointError, match=message), speculating(tiny(name), Drafts("mtp")):
        pass


def refused_on(name, method, options, message, count=3):
    return pytest.param(Drafts(method, count), {name: options}, message, marks=pytest.mark.only_on(name), id=message)


@pytest.mark.parametrize(
    ("drafts", "options", "message"),
    [
        pytest.param(Drafts("eagle3"), {}, per_host(vllm="needs a model", sglang="needs a checkpoint"), id="no head"),
        refused_on("vllm", "eagle", {}, "the method eagle"),
        refused_on(
            "vllm", "mtp", {"speculative_config": {"draft_sample_method": "probabilistic"}}, "draft_sample_method"
        ),
        refused_on("sglang", "ngram", {"speculative_eagle_topk": 4}, "--speculative-eagle-topk 4"),
        refused_on("sglang", "ngram", {"enable_mixed_chunk": True}, "--enable-mixed-chunk"),
        refused_on("sglang", "ngram", {}, "from 1 to 31 drafts", count=40),
    ],
)
def test_an_unsupported_option_is_named(tiny, drafts, options, message):
    with pytest.raises(UnsupportedError, match=message), speculating(tiny("llama"), drafts, **options):
        pass
