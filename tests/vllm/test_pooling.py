"""Embeddings, classes and ranks through vLLM's own calls and routes."""

import httpx
import pytest
import torch

from atom_core.errors import UnsupportedError
from tests.support import servers
from tests.support.marks import slow_except
from tests.support.models import checkpoints, pooling, sentences
from tests.support.models.pooling import INPUTS, assert_close
from tests.support.models.sentences import LONG_TEXT, OTHER_TEXT, TEXT
from tests.support.vllm.engines import engine

PROMPTS = [{"prompt_token_ids": ids} for ids in INPUTS]


def embedded(llm, prompts, **options):
    return [output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False, **options)]


def scored(llm, query, document, **options):
    return [output.outputs.score for output in llm.score(query, document, use_tqdm=False, **options)]


def pooled(llm, name, inputs=INPUTS):
    from vllm import PoolingParams

    prompts = [{"prompt_token_ids": ids} for ids in inputs]
    if pooling.classifies(name):
        outputs = llm.classify(prompts, pooling_params=PoolingParams(use_activation=False), use_tqdm=False)
        return [output.outputs.probs for output in outputs]
    return embedded(llm, prompts)


@pytest.mark.every_version
@pytest.mark.parametrize("name", ["chat", "prefix"])
def test_an_embedders_settings(tmp_path, name):
    from vllm import PoolingParams
    from vllm.exceptions import VLLMValidationError

    checkpoints.edit_config(sentences.save(name, tmp_path), is_matryoshka=True)
    if name == "prefix":  # vLLM alone would miss this spelling, and take the last token
        sentences.write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": ["mean"]})
    expected = sentences.expected(name, tmp_path, TEXT, LONG_TEXT)
    with engine(tmp_path, max_model_len=None) as llm:
        assert_close(embedded(llm, TEXT), expected[:1])
        assert_close(embedded(llm, TEXT, tokenization_kwargs={"padding": "max_length"}), expected[:1])
        assert_close(embedded(llm, [TEXT, LONG_TEXT], tokenization_kwargs={"truncate_prompt_tokens": -1}), expected)
        with pytest.raises(VLLMValidationError, match=f"{sentences.MAX_LENGTH} tokens"):
            embedded(llm, LONG_TEXT)
        assert len(embedded(llm, TEXT, pooling_params=PoolingParams(dimensions=40))[0]) == 40
        assert_close(scored(llm, TEXT, OTHER_TEXT), sentences.expected_similarity(name, tmp_path))
        with pytest.raises(ValueError, match=r"Call LLM\.embed"):
            llm.classify(TEXT)


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["chat-reranker"], ["chat-reranker", "reranker"]))
def test_a_cross_encoders_settings(tmp_path, name):
    # A trainer leaves this key, by which vLLM alone would drop the activation.
    checkpoints.edit_config(sentences.save(name, tmp_path), problem_type="regression")
    with engine(tmp_path, max_model_len=None) as llm:
        assert_close(scored(llm, TEXT, OTHER_TEXT), sentences.expected(name, tmp_path, (TEXT, OTHER_TEXT)))
        padded = pooled(llm, "qwen3-reranker", pooling.PADDED)
    assert_close(padded, pooling.expected("qwen3-reranker", tmp_path, pooling.PADDED))


def test_a_score_that_is_not_finite_raises(tmp_path):
    from atom_vllm.failures import FailedRequestsError

    folder = sentences.save("prefix", tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: [tensor.fill_(torch.nan) for tensor in tensors.values()])
    with engine(folder, max_model_len=None) as llm, pytest.raises(FailedRequestsError, match="not finite"):
        scored(llm, TEXT, OTHER_TEXT)


def test_a_decoder_embeds_in_chunks_and_after_a_prefix_hit(tmp_path):
    expected = pooling.expected("e5-mistral", pooling.save("e5-mistral", tmp_path))
    (tmp_path / "modules.json").unlink()
    options = {"runner": "pooling", "max_num_batched_tokens": 32, "max_num_seqs": 8, "max_model_len": None}
    with engine(tmp_path, **options) as llm:
        assert_close(pooled(llm, "e5-mistral"), expected)
        assert_close(pooled(llm, "e5-mistral"), expected)
        assert llm.embed(PROMPTS[3], use_tqdm=False)[0].num_cached_tokens > 0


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
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            post("/v1/embeddings", input=TEXT)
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "prefix"])
def test_the_routes_of_an_embedder_with_settings(tmp_path, name):
    flags = (folder := sentences.save(name, tmp_path / name), "--served-model-name", "model", "--dtype", "float32")
    with servers.server("vllm", *flags, log=tmp_path / "log", ready="Application startup complete") as client:

        def post(route, **body):
            return httpx.post(str(client.base_url.join(route)), json={"model": "model", **body})

        expected = sentences.expected(name, folder, TEXT)
        assert_close([post("/v1/embeddings", input=TEXT).json()["data"][0]["embedding"]], expected)
        assert_close([post("/pooling", input=TEXT).json()["data"][0]["data"]], expected)
        assert_close(post("/v2/embed", texts=[TEXT]).json()["embeddings"]["float"], expected)
        named = post("/v2/embed", texts=[TEXT], input_type="document").json()["embeddings"]["float"]
        assert_close(named, sentences.expected(name, folder, TEXT, prompt_name="document"))
        (ranked,) = post("/rerank", query=TEXT, documents=[OTHER_TEXT]).json()["results"]
        assert_close([ranked["relevance_score"]], sentences.expected_similarity(name, folder))
        refused = [
            post("/v1/embeddings", messages=[{"role": "user", "content": TEXT}]),
            post("/v1/embeddings", input=TEXT, dimensions=8),
            post("/v1/embeddings", input=LONG_TEXT),
            post("/pooling", input=TEXT, task="classify"),
        ]
    assert [answer.status_code for answer in refused] == [400] * len(refused)


@pytest.mark.slow
def test_a_request_outranks_the_setting_that_truncates(tmp_path):
    flags = (
        folder := sentences.save("prefix", tmp_path / "model"),
        "--served-model-name",
        "model",
        "--dtype",
        "float32",
    )
    options = {"log": tmp_path / "log", "ready": "Application startup complete", "ATOM_TRUNCATE": "1"}
    with servers.server("vllm", *flags, **options) as client:
        answer = client.embeddings.create(model="model", input=[TEXT, LONG_TEXT])
        assert_close([one.embedding for one in answer.data], sentences.expected("prefix", folder, TEXT, LONG_TEXT))
        shorter = client.embeddings.create(model="model", input=LONG_TEXT, extra_body={"truncate_prompt_tokens": 5})
        assert shorter.usage.prompt_tokens == 5
        body = {"model": "model", "texts": [LONG_TEXT], "truncate": "NONE"}
        assert httpx.post(str(client.base_url.join("/v2/embed")), json=body).status_code == 400
