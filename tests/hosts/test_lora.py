"""LoRA adapters side by side, through each host's own flags and calls."""

import shutil

import pytest
import torch

from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    CHUNKED,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    adapters,
    pooling,
    reference,
)
from tests.support.models.checkpoints import VOCABULARY, prompt

IDS = prompt(90)


def complete(llm, *names):
    return llm.generate([IDS] * len(names), 12, loras=list(names))


def assert_a_loaded_copy_outlives_its_files(llm, folder, expected):
    """Once that is gone too, only its own request fails. vLLM reads an adapter whenever it lacks it."""
    assert llm.native.llm_engine.list_loras() == {1, 2}
    shutil.rmtree(folder)
    assert tokens_of(complete(llm, "second")) == [expected]
    assert llm.native.llm_engine.remove_lora(2)
    with pytest.raises(RuntimeError, match="1 of 2 prompts failed"):
        complete(llm, None, "second")


@pytest.mark.every_version
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_adapters(tiny, tmp_path, tp):
    base = tiny("llama")
    first, second = (adapters.save(base, tmp_path / kind, kind) for kind in adapters.KINDS)
    pissa = adapters.save(base, tmp_path / "pissa", "plain", init_lora_weights="pissa")
    expected = [reference.greedy(model, [IDS], 12)[0] for model in (first.merged, base, second.merged)]
    assert len({tuple(tokens) for tokens in expected}) == 3
    with host.engine(base, loras={"first": first.adapter}, tp=tp, **CHUNKED) as llm:
        llm.load_lora("second", second.adapter)
        for _ in range(2):
            assert tokens_of(outputs := complete(llm, "first", None, "second")) == expected
        assert all(output.num_cached_tokens for output in outputs)

        # Other weights under the same name and path must not find the cache of the old ones.
        shutil.copytree(second.adapter, first.adapter, dirs_exist_ok=True)
        llm.load_lora("first", first.adapter)
        assert tokens_of(complete(llm, "first")) == expected[2:]

        if HOST == "vllm":
            assert_a_loaded_copy_outlives_its_files(llm, second.adapter, expected[2])
            llm.load_lora("pissa", pissa.adapter)
        else:
            with pytest.raises(host.RequestError, match="init_lora_weights"):
                llm.load_lora("pissa", pissa.adapter)
        with pytest.raises(host.RequestError, match=per_host(vllm="init_lora_weights", sglang="pissa")):
            complete(llm, "pissa")
        assert tokens_of(complete(llm, None)) == expected[1:2]


@pytest.mark.every_version
def test_adapters_of_every_kind_share_a_batch(tiny, tmp_path):
    base = tiny("qwen2-moe")
    recipes = {
        "experts": {"target_modules": "all-linear"},
        "dora": {"target_modules": ["o_proj", *adapters.BOTH_ENDS], "use_dora": True},
        "tokens": {"vocab_size": VOCABULARY + 3, "modules_to_save": [*adapters.BOTH_ENDS, "norm"]},
    }
    trained = {name: adapters.train(base, tmp_path / name, **recipe) for name, recipe in recipes.items()}
    names = ["experts", None, "dora", "tokens"]
    prompts = [IDS, IDS[:50], IDS[:9], [*IDS[:70], VOCABULARY + 1, 5]]
    room = {"vocab_size": VOCABULARY + 3, "stored_vocab_size": VOCABULARY}
    folders = {name: one.adapter for name, one in trained.items()}
    with host.engine(base, loras=folders, overrides=room, **CHUNKED) as llm:
        plain = llm.generate(prompts, 12, loras=names)
        scored = llm.generate(prompts, 12, loras=names, logprobs=0, prompt_logprobs=0)
    assert tokens_of(plain) == tokens_of(scored)
    for name, ids, output in zip(names, prompts, scored, strict=True):
        text = ids + output.tokens
        logits = (trained[name].logits(text) if name else reference.logits(base, text))[:-1]
        assert output.tokens == logits[len(ids) - 1 :].argmax(1).tolist()
        expected = logits.log_softmax(1)[range(len(logits)), text[1:]]
        torch.testing.assert_close(torch.tensor(output.prompt_logprobs + output.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_each_adapter_brings_its_classifiers_head(tmp_path):
    base = pooling.save("qwen3-classifier", tmp_path / "base")
    trained = {name: adapters.train(base, tmp_path / name, seed=ord(name), task_type="SEQ_CLS") for name in "ab"}
    inputs = [IDS, IDS[:7], IDS[:30]]
    (plain,) = pooling.expected("qwen3-classifier", base, inputs[1:2])
    expected = torch.stack([trained["a"].logits(inputs[0]), plain, trained["b"].logits(inputs[2])])
    folders = {name: one.adapter for name, one in trained.items()}
    with host.engine(base, tokenizer=True, context_length=None, loras=folders) as llm:
        pooling.assert_close(llm.classify(inputs, loras=["a", None, "b"]), expected)
