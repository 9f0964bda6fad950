"""Embeddings, classes and ranks."""

import pytest
import torch

from atom_core import CheckpointError
from tests.support.hosts import HOST, host, per_host
from tests.support.marks import slow_except
from tests.support.models import (
    pooling,
    sentences,
)
from tests.support.models.checkpoints import prompt
from tests.support.models.pooling import INPUTS, assert_close

_QUICK = ("xlm-roberta", per_host(vllm="gte-qwen2", sglang="qwen3-classifier"))
_OWN_SIZES = {"context_length": None, "sglang": {"max_total_tokens": None}}
_TOKEN_IDS = {"context_length": None, "tokenizer": HOST == "vllm"}  # vLLM does not pool without one


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(_QUICK, pooling.TINY))
def test_tiny(tmp_path, name):
    expected = pooling.expected(name, pooling.save(name, tmp_path))
    longest = 128 if "roberta" in name else 130
    needs_flag = pooling.TINY[name][0].endswith("ForCausalLM")
    with host.engine(tmp_path, **_TOKEN_IDS, sglang={"chunked_prefill_size": 64, "is_embedding": needs_flag}) as llm:
        pooled = llm.classify if pooling.classifies(name) else llm.embed
        assert llm.longest_input == longest
        for _ in range(2):
            assert_close(pooled(INPUTS), expected)
        for bad in ([2] * (longest + 1), [999]):
            with pytest.raises(host.RequestError):
                pooled([bad])
        with pytest.raises(Exception, match=per_host(vllm="generat", sglang="generates no text")) as refusal:
            llm.generate([[2]], 1)
        if HOST == "sglang":
            assert refusal.value.status_code == 400
        assert_close(pooled(INPUTS[:1]), expected[:1])
        assert_close(pooled(pooling.PADDED), pooling.expected(name, tmp_path, pooling.PADDED))


@pytest.mark.slow_on("sglang")
def test_the_advice_for_remote_code_works(tmp_path):
    expected = sentences.save_remote_embedder(tmp_path)
    options = {"tokenizer": True, "context_length": None, "sglang": {"is_embedding": True}}
    flag = per_host(vllm="--hf-overrides", sglang="--json-model-override-args")
    with pytest.raises(CheckpointError, match=flag), host.engine(tmp_path, **options):
        pass
    with host.engine(tmp_path, overrides={"is_causal": False}, **options) as llm:
        assert_close(llm.embed([sentences.TEXT]), expected)


@pytest.mark.parametrize("as_cross_encoder", slow_except([per_host(vllm=False, sglang=True)], [False, True]))
def test_a_reranker_that_answers_with_a_token(tmp_path, as_cross_encoder):
    sentences.save_answering_reranker(tmp_path, as_cross_encoder=as_cross_encoder, tie_word_embeddings=True)
    overrides = None if as_cross_encoder else sentences.RERANKER_OVERRIDES
    flags = {"vllm": {"runner": "pooling"}, "sglang": {"is_embedding": True}}
    with host.engine(tmp_path, tokenizer=True, context_length=None, overrides=overrides, **flags) as llm:
        scores = torch.as_tensor(llm.score(f"{sentences.TEXT} ", [sentences.OTHER_TEXT])).flatten()
    tokens = sentences.ANSWERED_CHAT if as_cross_encoder else f"{sentences.TEXT} {sentences.OTHER_TEXT}"
    expected = sentences.expected_answer(tmp_path, tokens)
    assert_close(scores, expected.sigmoid() if HOST == "vllm" and not as_cross_encoder else expected)


@pytest.mark.parametrize("model", slow_except(pooling.EMBEDDERS[:1], pooling.EMBEDDERS))
def test_a_real_embedder(model):
    with host.engine(model, tokenizer=True, **_OWN_SIZES) as llm:
        assert llm.longest_input == (256 if "MiniLM" in model else 512)
        assert_close(llm.embed(pooling.TEXTS), pooling.real_embeddings(model))


@pytest.mark.slow
def test_the_default_dtype_is_close_to_float32():
    with host.engine(pooling.EMBEDDERS[0], tokenizer=True, dtype="auto", **_OWN_SIZES) as llm:
        actual = torch.as_tensor(llm.embed(pooling.TEXTS))
    # Ten times float16's rounding of a unit vector.
    assert (actual - pooling.real_embeddings(pooling.EMBEDDERS[0])).norm(dim=1).max() < 10 * 2**-11


@pytest.mark.parametrize("name", slow_except(_QUICK[:1], pooling.TINY))
def test_a_result_has_the_same_bits_in_any_batch(tmp_path, name):
    pooling.save(name, tmp_path)
    inputs = [prompt(3 + 7 * seed % 90, seed) for seed in range(40)]
    needs_flag = pooling.TINY[name][0].endswith("ForCausalLM")
    with host.engine(tmp_path, dtype="bfloat16", **_TOKEN_IDS, sglang={"is_embedding": needs_flag}) as llm:
        pooled = llm.classify if pooling.classifies(name) else llm.embed
        together = torch.as_tensor(pooled(inputs))
        alone = torch.cat([torch.as_tensor(pooled([ids])) for ids in inputs])
    assert torch.equal(together, alone)


@pytest.mark.every_version
def test_a_real_reranker():
    with host.engine(pooling.RERANKER, tokenizer=True, **_OWN_SIZES) as llm:
        assert_close(llm.score(pooling.QUERY, pooling.TEXTS), pooling.real_scores())
        if HOST == "vllm":
            from vllm import PoolingParams

            instructed = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "Be strict."}})
            with pytest.raises(host.RequestError, match="no template to put an instruction"):
                llm.native.score(sentences.TEXT, sentences.OTHER_TEXT, pooling_params=instructed)


@pytest.mark.parametrize(
    "tp", [pytest.param(1, marks=pytest.mark.slow_on("sglang")), pytest.param(2, marks=pytest.mark.slow)]
)
def test_an_embedding_that_is_not_finite_fails_alone(tmp_path, tp):
    expected = pooling.expected("bert", pooling.save("bert", tmp_path), [[2, 3]])
    pooling.spoil_token(tmp_path, 4)
    cause = per_host(vllm="1 of 2 prompts failed, the first at index 1", sglang="500: ")
    with host.engine(tmp_path, tp=tp, **_TOKEN_IDS) as llm:
        with pytest.raises(host.ComputeError, match=f"{cause}.*not finite"):
            llm.embed([[2, 3], [4]])
        assert_close(llm.embed([[2, 3]]), expected)
