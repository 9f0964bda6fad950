"""Drafts change how fast text comes, and nothing else."""

import pytest

from atom_core import CheckpointError
from atom_core.errors import UnsupportedError
from tests.support.models import checkpoints, eagle, heads, images, letters, reference
from tests.support.sglang.engines import PROMPTS, assert_like_transformers, engine, generate, tokens_of

_COUNTING = [
    [token % heads.CYCLE for token in range(start, start + length)] for start, length in ((0, 5), (9, 70), (3, 1))
]
_TIGHT = {"max_total_tokens": 200, "schedule_conservativeness": 0.05, "context_length": 128}


def speculating(folder, algorithm, draft=None, drafts=3, **options):
    return engine(
        folder,
        speculative_algorithm=algorithm,
        speculative_draft_model_path=draft and str(draft),
        speculative_num_draft_tokens=drafts + 1,
        **{"chunked_prefill_size": 64} | options,
    )


def tokens_in_a_step(outputs):
    infos = [output["meta_info"] for output in outputs]
    return sum(info["completion_tokens"] - 1 for info in infos) / sum(info["spec_verify_ct"] for info in infos)


def source_of(algorithm, striding, tmp_path):
    """A target, any draft, and prompts on which drafts are mostly right."""
    if algorithm == "NEXTN":
        return heads.WithHead("glm4-moe").learn_to_count().save(tmp_path / "mtp"), None, _COUNTING
    target, head = striding
    return target, {"EAGLE3": head, "STANDALONE": target, "NGRAM": None}[algorithm], eagle.STRIDES


_ALGORITHMS = ["NEXTN", "EAGLE3", "STANDALONE", "NGRAM"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("algorithm", _ALGORITHMS)
def test_radix_hits_retraction_and_a_grammar(striding, tmp_path, algorithm, ranks):
    target, draft, prompts = source_of(algorithm, striding, tmp_path)
    folder = letters.with_tokenizer(target, tmp_path)
    with speculating(folder, algorithm, draft, drafts=2, tp_size=ranks, skip_tokenizer_init=False, **_TIGHT) as llm:
        assert_like_transformers(llm, target, prompts, 12)
        crowd = [prompts[1][start : start + 14] for start in range(7)]
        outputs = generate(llm, crowd, 50)
        assert tokens_of(outputs) == reference.greedy(target, crowd, 50)
        assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0
        assert tokens_in_a_step(outputs) > 2.2
        outputs = generate(llm, [prompts[0], prompts[1]], 30, regex=letters.PATTERN)
        assert tokens_of(outputs) == [letters.greedy(target, ids) for ids in prompts[:2]]
        assert tokens_in_a_step(outputs) > 1


@pytest.mark.every_version
def test_partial_acceptance_on_a_hybrid(tmp_path):
    folder = heads.WithHead("qwen3-next").learn_to_count(head_learns_below=17).save(tmp_path)
    with speculating(folder, "NEXTN") as llm:
        outputs = generate(llm, _COUNTING, 80)
        assert tokens_of(outputs) == reference.greedy(folder, _COUNTING, 80)
        assert 1.5 < tokens_in_a_step(outputs) < 3.5
        conversation = [_COUNTING[1] + outputs[1]["output_ids"] + [3, 4]]
        (continued,) = generate(llm, conversation, 8)
        assert tokens_of([continued]) == reference.greedy(folder, conversation, 8)
        assert continued["meta_info"]["cached_tokens"] > 70


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in heads.NAMES if name != "glm4-moe"])
def test_each_head(tmp_path, name):
    folder = heads.WithHead(name).learn_to_count().save(tmp_path / name)
    sees = name in checkpoints.SEEING
    with speculating(images.save(folder, tmp_path) if sees else folder, "EAGLE", skip_tokenizer_init=not sees) as llm:
        assert tokens_of(generate(llm, PROMPTS, 12)) == reference.greedy(folder, PROMPTS, 12)
        assert tokens_in_a_step(generate(llm, _COUNTING, 31)) > 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "page_size"), [("gpt-oss", 16), ("qwen3-next", 1)])
def test_ngrams_beside_other_caches(tiny, name, page_size):
    with speculating(tiny(name), "NGRAM", page_size=page_size) as llm:
        outputs = generate(llm, PROMPTS, 90)
    assert tokens_of(outputs) == reference.greedy(tiny(name), PROMPTS, 90)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_drafts_that_come_and_go(striding, monkeypatch, ranks):
    monkeypatch.delenv("ATOM_FIXED_DRAFTS")
    target, head = striding
    with speculating(target, "EAGLE3", head, tp_size=ranks) as llm:
        first = generate(llm, eagle.STRIDES, 28)
        assert_like_transformers(llm, target, eagle.STRIDES, 28)
    assert tokens_of(first) == reference.greedy(target, eagle.STRIDES, 28)
    assert tokens_in_a_step(first) > 1  # it tries drafts before it can tell whether they pay


@pytest.mark.every_version
def test_sampling_is_as_without_drafts(tmp_path):
    folder = heads.WithHead("glm4-moe").learn_to_count().save(tmp_path)
    warm = {"temperature": 1.5, "top_k": 30}
    seeded = [
        {**warm, "sampling_seed": 3},
        {**warm, "sampling_seed": 4, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    ]
    logprobs = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [1, 5]}

    def answers(llm):
        outputs = [output for sampling in seeded for output in generate(llm, _COUNTING, 40, logprobs, **sampling)]
        kinds = ("output_top_logprobs", "output_token_ids_logprobs")
        entries = [entry for output in outputs for kind in kinds for row in output["meta_info"][kind] for entry in row]
        return tokens_of(outputs), [entry[0] for entry in entries]

    with engine(folder) as llm:
        expected_tokens, expected_logprobs = answers(llm)
    with speculating(folder, "NEXTN") as llm:
        tokens, reported = answers(llm)
        outputs = generate(llm, _COUNTING[:1], 3, **warm, n=600, sampling_seed=0)
    assert tokens == expected_tokens
    assert reported == pytest.approx(expected_logprobs, abs=1e-3)
    assert tokens_in_a_step(outputs) > 1.1
    # The first token is drawn with no drafts. The second is verified against one.
    draws = [draw[1] for draw in tokens_of(outputs) if draw[0] == 5]
    reference.assert_distribution(folder, [*_COUNTING[0], 5], warm, draws)


@pytest.mark.parametrize(
    ("algorithm", "options", "error", "message"),
    [
        ("NEXTN", {}, CheckpointError, "LlamaForCausalLM has no MTP head"),
        ("EAGLE3", {}, UnsupportedError, "needs a checkpoint"),
        ("NGRAM", {"speculative_eagle_topk": 4}, UnsupportedError, "--speculative-eagle-topk 4"),
        ("NGRAM", {"enable_mixed_chunk": True}, UnsupportedError, "--enable-mixed-chunk"),
        ("NGRAM", {"drafts": 40}, UnsupportedError, "from 1 to 31 drafts"),
    ],
)
def test_refusals(tiny, algorithm, options, error, message):
    with pytest.raises(error, match=message), speculating(tiny("llama"), algorithm, **options):
        pass
