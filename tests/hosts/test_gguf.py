"""GGUF files that see, embed or rerank, or have sampling defaults. Each is served from the file alone."""

import shutil

import pytest
import torch

from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import assert_chat
from tests.support.models import checkpoints, gguf_encoders, gguf_files, gguf_seeing, images, pooling, reference
from tests.support.models.pooling import assert_close

pytestmark = pytest.mark.usefixtures("own_cache")


def assert_sees(file, folder, pictures):
    steps = per_host(vllm={"step_tokens": 256, "page_size": 16}, sglang={})
    with host.engine(file, tokenizer=True, **steps, sglang={"enable_multimodal": True}) as llm:
        output = llm.chat(images.messages(map(images.url, pictures)), 8)
    assert_chat(output, *images.greedy(folder, pictures, 8))


@pytest.mark.slow
def test_images_through_the_mmproj_beside_it(tiny, tmp_path):
    assert_sees(gguf_seeing.save(tmp_path), tiny("qwen3.5"), images.PICTURES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-vl", "gemma3-with-vision"])
def test_images_through_the_converters_mmproj(convert, tiny, tmp_path, name):
    file = gguf_seeing.converted(convert, tiny(name), tmp_path)
    picture = images.picture(64, 72)  # large enough not to be scaled
    assert_sees(file, shutil.copytree(tmp_path / "checkpoint", tmp_path / name), [picture])


@pytest.mark.slow
def test_qwen35_without_an_mmproj_and_with_sampling_defaults(tiny, tmp_path):
    file = gguf_seeing.save(tmp_path, **{"general.sampling.temp": 2.0, "general.sampling.top_k": 1})
    (tmp_path / "mmproj-F32.gguf").unlink()
    messages = images.messages([])
    (expected,) = reference.greedy(tiny("qwen3.5"), [checkpoints.prompt(5)], 8)
    cache = per_host(vllm=("--kv-cache-memory-bytes", 64 << 20), sglang=("--max-total-tokens", 2048))
    flags = (file, "--served-model-name", "model", "--dtype", "float32", *cache)
    with host.server(*flags, log=tmp_path / "log", XDG_CACHE_HOME=str(tmp_path)) as client:

        def answer(**sampling):
            reply = client.chat.completions.create(model="model", messages=messages, max_tokens=8, extra_body=sampling)
            return reply.choices[0].message.content

        tokens = gguf_seeing.vocabulary()["tokenizer.ggml.tokens"]
        assert answer() == "".join(tokens[token] for token in expected)
        assert answer(top_k=100, seed=0) != answer()


@pytest.mark.slow
def test_a_real_embedder(tmp_path):
    name = pooling.EMBEDDERS[0]
    metadata, tensors = gguf_encoders.contents(reference.load(name), "mean")
    vocabulary = gguf_encoders.wordpiece(reference.tokenizer(name))
    with host.engine(gguf_files.write(tmp_path / "model.gguf", metadata | vocabulary, tensors), tokenizer=True) as llm:
        assert_close(llm.embed(pooling.TEXTS), pooling.real_embeddings(name))


@pytest.mark.slow
def test_a_reranker_that_answers_yes_or_no(tmp_path):
    documents = ["the keeper climbed", "salted fish"]
    file, logits = gguf_encoders.save_yes_or_no(tmp_path, "the lamp", documents)
    with host.engine(file, tokenizer=True) as llm:
        scores = torch.tensor(llm.score("the lamp", documents)).flatten()
    assert_close(scores, logits.sigmoid() if HOST == "vllm" else logits)
