"""LoRA adapters side by side, through each host's own flags and calls."""

import shutil

import pytest

from tests.support.hosts import HOST, host, per_host
from tests.support.hosts.answers import (
    CHUNKED,
)
from tests.support.hosts.interface import tokens_of
from tests.support.models import (
    adapters,
    reference,
)
from tests.support.models.checkpoints import prompt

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
    dora = adapters.save(base, tmp_path / "dora", "plain", use_dora=True)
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
            llm.load_lora("dora", dora.adapter)
        else:
            with pytest.raises(host.RequestError, match="use_dora"):
                llm.load_lora("dora", dora.adapter)
        with pytest.raises(host.RequestError, match=per_host(vllm="use_dora", sglang="dora")):
            complete(llm, "dora")
        assert tokens_of(complete(llm, None)) == expected[1:2]
