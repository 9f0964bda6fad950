"""Embeddings, classes and ranks through SGLang's own calls and routes."""

import httpx
import pytest
import torch
from fastapi import HTTPException

from atom_sglang.errors import RequestError
from tests import pooling, servers
from tests.marks import slow_except
from tests.pooling import INPUTS, assert_close
from tests.sglang.engines import engine, generate

_QUICK = ("xlm-roberta", "qwen3-classifier")
_OWN_SIZES = {"context_length": None, "max_total_tokens": None}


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
