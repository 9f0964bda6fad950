"""Embeddings, classes and ranks through SGLang's own calls and routes."""

import importlib.util
import json

import httpx
import openai
import pytest
import torch
import transformers

from atom_sglang.errors import RequestError
from tests.support import servers
from tests.support.marks import slow_except
from tests.support.models import checkpoints, pooling, sentences
from tests.support.models.pooling import INPUTS, assert_close
from tests.support.models.sentences import LONG_TEXT, OTHER_TEXT, TEXT
from tests.support.sglang.engines import engine

_WITH_TEXT = {"skip_tokenizer_init": False, "context_length": None}
_ROUTES = {
    "embeddings": ("openai.serving_embedding", "OpenAIServingEmbedding", "EmbeddingRequest"),
    "classify": ("openai.serving_classify", "OpenAIServingClassify", "ClassifyRequest"),
    "rerank": ("openai.serving_rerank", "OpenAIServingRerank", "V1RerankReqInput"),
    "score": ("openai.serving_score", "OpenAIServingScore", "ScoringRequest"),
    "embed": ("cohere.serving_embedding", "CohereServingEmbedding", "CohereEmbedRequest"),
}
_PAIR = {"query": TEXT, "documents": [OTHER_TEXT]}


def ask(llm, route, **body):
    """SGLang's own handler of a route, on an engine, which starts much sooner than a server. It raises for a 400."""
    module_name, handler_name, request_name = _ROUTES[route]
    module = importlib.import_module(f"sglang.srt.entrypoints.{module_name}")
    parts = (llm.tokenizer_manager,) if route == "score" else (llm.tokenizer_manager, llm.template_manager)
    request = getattr(module, request_name)(**body)
    answer = llm.loop.run_until_complete(getattr(module, handler_name)(*parts).handle_request(request, None))
    if not hasattr(answer, "status_code"):
        return answer
    assert answer.status_code in (200, 400), answer.body
    if answer.status_code == 400:
        raise ValueError(answer.body.decode())
    return json.loads(answer.body)


def assert_refused(llm, route, message, **body):
    with pytest.raises(ValueError, match=message):
        ask(llm, route, **body)


def pooled(llm, inputs):
    from sglang.srt.managers.io_struct import EmbeddingReqInput

    answers = llm.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=inputs), None)
    outputs = llm.loop.run_until_complete(anext(answers))
    return torch.tensor([output["embedding"] for output in outputs]).view(len(inputs), -1)


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["chat"], ["chat", "prefix"]))
def test_an_embedders_settings_and_routes(tmp_path, name):
    checkpoints.edit_config(sentences.save(name, tmp_path), is_matryoshka=True)
    expected = sentences.expected(name, tmp_path, TEXT, LONG_TEXT)
    with engine(tmp_path, is_embedding=True, allow_auto_truncate=True, **_WITH_TEXT) as llm:
        assert_close([output["embedding"] for output in llm.encode([TEXT, LONG_TEXT])], expected)
        assert len(llm.encode(TEXT, dimensions=40)["embedding"]) == 40
        for given in (TEXT, [{"text": TEXT}]):
            assert_close([ask(llm, "embeddings", input=given).data[0].embedding], expected[:1])
        if importlib.util.find_spec("sglang.srt.entrypoints.cohere"):
            assert_close(ask(llm, "embed", texts=[TEXT, LONG_TEXT])["embeddings"]["float"], expected)
            named = ask(llm, "embed", texts=[TEXT], input_type="document")["embeddings"]["float"]
            assert_close(named, sentences.expected(name, tmp_path, TEXT, prompt_name="document"))
            assert_refused(llm, "embed", "Shorten", texts=[LONG_TEXT], truncate="NONE")
            assert_refused(llm, "embed", "plain text", inputs=[{"content": [{"type": "text", "text": TEXT}]}])

        assert_refused(llm, "rerank", "serving an embedder", **_PAIR)
        assert_refused(llm, "classify", "serving an embedder", input=TEXT)
        assert_refused(llm, "score", "serving an embedder", query=TEXT, items=[OTHER_TEXT])
        with pytest.raises(RequestError, match="serving an embedder"):
            llm.rerank([[TEXT, OTHER_TEXT]])


@pytest.mark.every_version
@pytest.mark.parametrize("name", slow_except(["chat-reranker"], ["chat-reranker", "reranker"]))
def test_a_cross_encoders_settings_and_routes(tmp_path, name):
    expected = sentences.expected(name, sentences.save(name, tmp_path), (TEXT, OTHER_TEXT))
    with engine(tmp_path, **_WITH_TEXT) as llm:
        assert_close([one.score for one in ask(llm, "rerank", **_PAIR)], expected)
        assert_close(pooled(llm, pooling.PADDED), pooling.expected("qwen3-reranker", tmp_path, pooling.PADDED).tanh())

        image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        assert_refused(llm, "rerank", "without images", query=TEXT, documents=[image])
        assert_refused(llm, "rerank", "no place for instruct", instruct="Be strict.", **_PAIR)
        assert_refused(llm, "rerank", "Shorten", query=TEXT, documents=[LONG_TEXT])
        assert_refused(llm, "embeddings", "serving a classifier", input=TEXT)
        assert_refused(llm, "classify", "no choice of labels", input=TEXT)
        assert_refused(llm, "score", "softmax is 1", query=TEXT, items=[OTHER_TEXT], apply_softmax=True)
        assert_refused(llm, "score", "not tokens", query=TEXT, items=[OTHER_TEXT], label_token_ids=[3])
        with pytest.raises(RequestError, match="serving a classifier"):
            llm.encode(TEXT, dimensions=1)


@pytest.mark.every_version
@pytest.mark.parametrize(
    "values",
    [
        {"problem_type": "multi_label_classification"},
        pytest.param({"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}, marks=pytest.mark.slow),
    ],
)
def test_the_routes_of_a_classifier_of_several_labels(tmp_path, values):
    checkpoints.edit_config(pooling.save("bert-classifier", tmp_path), **values)
    sentences.save_tokenizer(tmp_path)
    expected = pooling.expected("bert-classifier", tmp_path, [sentences.token_ids("a Kettle boils </s>")])
    with engine(tmp_path, **_WITH_TEXT) as llm:
        assert_close([ask(llm, "classify", input=TEXT).data[0].probs], expected.sigmoid())
        scores = ask(llm, "score", query="a Kettle", items=[" boils"])["scores"]
        assert_close(scores, expected if "problem_type" in values else expected.sigmoid())
        assert_refused(llm, "rerank", "one label, and this one has 3", **_PAIR)


@pytest.mark.slow
def test_a_model_that_generates_refuses_to_pool(tiny, tmp_path):
    # SGLang takes any model with this in its path for a reranker.
    sentences.save_tokenizer(folder := checkpoints.copy(tiny("qwen3"), tmp_path / "qwen3-vl"))
    with engine(folder, **_WITH_TEXT) as llm:
        assert_refused(llm, "rerank", "model that generates", **_PAIR)
        assert_refused(llm, "embeddings", "server that generates", input=TEXT)
        assert_refused(llm, "classify", "server that generates", input=TEXT)


@pytest.mark.slow
def test_a_llama_tokenizer_that_transformers_5_saved_keeps_its_ends(tmp_path):
    """transformers 5 saves no add_eos_token, and SGLang then drops the token that an embedder like e5-mistral reads."""
    pooling.save("e5-mistral", tmp_path)
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}
    transformers.LlamaTokenizer(vocabulary, [], add_bos_token=True, add_eos_token=True).save_pretrained(tmp_path)
    with engine(tmp_path, **_WITH_TEXT) as llm:
        assert_close([llm.encode("a")["embedding"]], pooling.expected("e5-mistral", tmp_path, [[1, 3, 4, 2]]))


def post(folder, checkpoint, route, **body):
    flags = ("--model-path", checkpoint, "--dtype", "float32")
    with servers.server("sglang", *flags, log=folder / "log", ready="ready to roll") as client:
        return httpx.post(str(client.base_url.join(route)), json=body).raise_for_status().json()


@pytest.mark.slow
def test_the_route_of_a_reranker(tmp_path):
    ranked = post(tmp_path, pooling.RERANKER, "rerank", query=pooling.QUERY, documents=pooling.TEXTS)
    assert_close([one["score"] for one in ranked], pooling.real_scores().sort(descending=True).values)


@pytest.mark.slow
def test_the_route_of_a_classifier(tmp_path):
    expected = pooling.expected("bert-classifier", pooling.save("bert-classifier", tmp_path), INPUTS[2:3])
    (classified,) = post(tmp_path, tmp_path, "classify", model="model", input=INPUTS[2])["data"]
    assert_close([classified["probs"]], expected.softmax(-1))


@pytest.mark.slow
def test_a_server_starts_with_a_template_that_takes_only_pairs(tmp_path):
    folder = sentences.save("chat-reranker", tmp_path / "model")
    only_pairs = sentences.TEMPLATE.replace("in messages", "in messages if m.role != 'user'")
    (folder / "chat_template.jinja").write_text(only_pairs)
    (ranked,) = post(tmp_path, folder, "rerank", **_PAIR)
    assert_close([ranked["score"]], sentences.expected("chat-reranker", folder, (TEXT, OTHER_TEXT)))


@pytest.mark.slow
def test_the_native_route_refuses_to_classify_with_an_embedder(tmp_path):
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        post(tmp_path, pooling.save("bert", tmp_path / "model"), "/classify", input_ids=[2, 3])


@pytest.mark.slow
def test_a_model_that_embeds_refuses_a_stream_before_it_begins(tiny, tmp_path):
    flags = ("--model-path", tiny("llama"), "--skip-tokenizer-init", "--is-embedding")
    with servers.server("sglang", *flags, log=tmp_path / "log", ready="ready to roll") as client:
        for path in ("/generate", "/v1/responses", "/v1/messages"):
            url = str(client.base_url).replace("/v1/", path)
            with pytest.raises(openai.BadRequestError, match="ATOM generates no text"):
                client.post(url, cast_to=object, body={"input_ids": [1, 2], "stream": True})


@pytest.mark.slow
def test_the_routes_of_a_classifier_of_tokens(tmp_path):
    expected = pooling.expected("qwen3-tokens", pooling.save("qwen3-tokens", tmp_path), INPUTS[-1:])
    with engine(tmp_path, chunked_prefill_size=64, **_WITH_TEXT) as llm:
        for _ in range(2):  # neither chunks nor a cached prefix may hide a token
            assert_close(pooled(llm, INPUTS[-1:]).view_as(expected), expected)
        assert_refused(llm, "classify", "classifier of tokens", input=[2, 3])
        assert_refused(llm, "rerank", "classifier of tokens", **_PAIR)
        assert_refused(llm, "embeddings", "gives no embeddings", input=[2, 3])
