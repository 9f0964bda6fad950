"""Embeddings, classes and ranks through SGLang's own calls and routes."""

import importlib.util
import json

import httpx
import pytest
import torch
import transformers
from fastapi import HTTPException

from atom_core import CheckpointError
from atom_sglang.errors import RequestError
from tests.support import servers
from tests.support.marks import slow_except
from tests.support.models import checkpoints, pooling, sentences
from tests.support.models.pooling import INPUTS, assert_close
from tests.support.models.sentences import LONG_TEXT, OTHER_TEXT, TEXT
from tests.support.sglang.engines import engine, generate

_QUICK = ("xlm-roberta", "qwen3-classifier")
_OWN_SIZES = {"context_length": None, "max_total_tokens": None}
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
@pytest.mark.parametrize("name", slow_except(_QUICK, pooling.TINY))
def test_tiny(tmp_path, name):
    expected = pooling.expected(name, pooling.save(name, tmp_path))
    needs_flag = pooling.TINY[name][0].endswith("ForCausalLM")
    with engine(tmp_path, context_length=None, chunked_prefill_size=64, is_embedding=needs_flag) as llm:
        for _ in range(2):
            assert_close(pooled(llm, INPUTS), expected)
        for bad in ([2] * (129 if "roberta" in name else 131), [999]):
            with pytest.raises((ValueError, RequestError)):
                pooled(llm, [bad])
        with pytest.raises(RequestError, match="generates no text"):
            generate(llm, [[2]], 1)
        assert_close(pooled(llm, INPUTS[:1]), expected[:1])
        assert_close(pooled(llm, pooling.PADDED), pooling.expected(name, tmp_path, pooling.PADDED))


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
def test_the_advice_for_remote_code_works(tmp_path):
    expected = sentences.save_remote_embedder(tmp_path)
    options = {"is_embedding": True, **_WITH_TEXT}
    with pytest.raises(CheckpointError, match="--json-model-override-args"), engine(tmp_path, **options):
        pass
    with engine(tmp_path, json_model_override_args='{"is_causal": false}', **options) as llm:
        assert_close([llm.encode(TEXT)["embedding"]], expected)


@pytest.mark.slow
def test_a_llama_tokenizer_that_was_saved_again_keeps_its_ends(tmp_path):
    """transformers 5 saves no add_eos_token, and SGLang then drops the token that an embedder like e5-mistral reads."""
    pooling.save("e5-mistral", tmp_path)
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}
    transformers.LlamaTokenizer(vocabulary, [], add_bos_token=True, add_eos_token=True).save_pretrained(tmp_path)
    with engine(tmp_path, **_WITH_TEXT) as llm:
        assert_close([llm.encode("a")["embedding"]], pooling.expected("e5-mistral", tmp_path, [[1, 3, 4, 2]]))


@pytest.mark.parametrize("model", [pooling.EMBEDDERS[0], pytest.param(pooling.EMBEDDERS[1], marks=pytest.mark.slow)])
def test_a_real_embedder(model):
    with engine(model, skip_tokenizer_init=False, **_OWN_SIZES) as llm:
        assert llm.tokenizer_manager.model_config.atom_longest_input == (256 if "MiniLM" in model else 512)
        outputs = llm.encode(pooling.TEXTS)
    assert_close([output["embedding"] for output in outputs], pooling.real_embeddings(model))


@pytest.mark.every_version
def test_a_real_reranker():
    with engine(pooling.RERANKER, skip_tokenizer_init=False, **_OWN_SIZES) as llm:
        outputs = llm.rerank([[pooling.QUERY, text] for text in pooling.TEXTS])
    assert_close([output["embedding"] for output in outputs], pooling.real_scores())


@pytest.mark.slow
def test_an_embedding_that_is_not_finite_fails_alone(tmp_path):
    expected = pooling.expected("bert", pooling.save("bert", tmp_path), [[2, 3]])
    pooling.spoil_token(tmp_path, 4)
    with engine(tmp_path, context_length=None, tp_size=2) as llm:
        with pytest.raises(HTTPException, match=r"500: .*not finite"):
            pooled(llm, [[4]])
        assert_close(pooled(llm, [[2, 3]]), expected)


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
