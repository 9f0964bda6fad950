"""Embeddings, classes and ranks through vLLM's own calls and routes."""

import httpx
import pytest
import torch

from atom_core.errors import UnsupportedError
from tests import pooling, servers
from tests.marks import slow_except
from tests.pooling import INPUTS, assert_close
from tests.vllm.engines import engine

PROMPTS = [{"prompt_token_ids": ids} for ids in INPUTS]
_QUICK = ("xlm-roberta", "gte-qwen2")


def pooled(llm, name):
    from vllm import PoolingParams

    if pooling.classifies(name):
        outputs = llm.classify(PROMPTS, pooling_params=PoolingParams(use_activation=False), use_tqdm=False)
        return [output.outputs.probs for output in outputs]
    return [output.outputs.embedding for output in llm.embed(PROMPTS, use_tqdm=False)]


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(_QUICK, pooling.TINY))
def test_tiny(tmp_path, name):
    expected = pooling.expected(name, pooling.save(name, tmp_path))
    with engine(tmp_path, max_model_len=None) as llm:
        assert llm.llm_engine.model_config.max_model_len == (128 if "roberta" in name else 130)
        for _ in range(2):
            assert_close(pooled(llm, name), expected)


def test_a_decoder_embeds_in_chunks_and_after_a_prefix_hit(tmp_path):
    expected = pooling.expected("e5-mistral", pooling.save("e5-mistral", tmp_path))
    (tmp_path / "modules.json").unlink()
    options = {"runner": "pooling", "max_num_batched_tokens": 32, "max_num_seqs": 8, "max_model_len": None}
    with engine(tmp_path, **options) as llm:
        assert_close(pooled(llm, "e5-mistral"), expected)
        assert_close(pooled(llm, "e5-mistral"), expected)
        assert llm.embed(PROMPTS[3], use_tqdm=False)[0].num_cached_tokens > 0


@pytest.mark.parametrize("model", [pooling.EMBEDDERS[0], pytest.param(pooling.EMBEDDERS[1], marks=pytest.mark.slow)])
def test_a_real_embedder(model):
    with engine(model, max_model_len=None) as llm:
        assert llm.llm_engine.model_config.max_model_len == (256 if "MiniLM" in model else 512)
        outputs = llm.embed(pooling.TEXTS, use_tqdm=False)
    assert_close([output.outputs.embedding for output in outputs], pooling.real_embeddings(model))


@pytest.mark.every_version
def test_a_real_reranker():
    with engine(pooling.RERANKER) as llm:
        outputs = llm.score(pooling.QUERY, pooling.TEXTS, use_tqdm=False)
    assert_close([output.outputs.score for output in outputs], pooling.real_scores())


def test_an_embedding_that_is_not_finite_is_an_error(tmp_path):
    from atom_vllm.failures import FailedRequestsError

    pooling.spoil_token(pooling.save("bert", tmp_path), 4)
    with (
        engine(tmp_path, max_model_len=None) as llm,
        pytest.raises(FailedRequestsError, match=r"1 of 2 prompts failed, the first at index 1.*not finite"),
    ):
        llm.embed([{"prompt_token_ids": [2, 3]}, {"prompt_token_ids": [4]}], use_tqdm=False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"runner": "generate"}, "can only embed"),
        ("bert", {"convert": "classify"}, "can only embed"),
        ("llama-mean", {"enable_prefix_caching": True}, "whole in one step"),
        ("xlm-roberta", {"max_model_len": 130}, "positions for only 128 tokens"),
    ],
)
def test_options_that_would_mislead_are_refused(tmp_path, name, options, message):
    from vllm import LLM

    with pytest.raises(UnsupportedError, match=message):
        LLM(str(pooling.save(name, tmp_path)), **options)


@pytest.mark.slow
def test_the_routes_of_a_reranker(tmp_path):
    flags = (pooling.RERANKER, "--dtype", "float32")
    with servers.server("vllm", *flags, log=tmp_path / "log", ready="Application startup complete") as client:

        def post(route, **body):
            return httpx.post(str(client.base_url.join(route)), json=body).raise_for_status().json()

        ranked = post("/rerank", query=pooling.QUERY, documents=pooling.TEXTS)["results"]
        scored = post("/score", text_1=pooling.QUERY, text_2=pooling.TEXTS)["data"]
        (classified,) = post("/classify", input=[[101, 7852, 102]])["data"]
    expected = pooling.real_scores()
    assert [one["index"] for one in ranked] == expected.argsort(descending=True).tolist()
    assert_close([one["score"] for one in scored], expected)
    assert_close([classified["probs"]], pooling.expected("bert-classifier", pooling.RERANKER, [[101, 7852, 102]]))


@pytest.mark.slow
def test_the_route_of_an_embedder_under_tp(tmp_path):
    import openai

    expected = pooling.expected("bert", folder := pooling.save("bert", tmp_path / "bert"), [[2, 3], [6]])
    pooling.spoil_token(folder, 4)
    flags = (folder, "--served-model-name", "model", "--dtype", "float32", "-tp", 2)
    with servers.server("vllm", *flags, log=tmp_path / "log", ready="Application startup complete") as client:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.embeddings.create(model="model", input=[[4]])
        for bad in ([999], [2] * 131):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="model", input=[bad])
        answer = client.embeddings.create(model="model", input=[[2, 3], [6]])
    assert_close(torch.tensor([one.embedding for one in answer.data]), expected)
