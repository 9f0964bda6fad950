"""LoRA through SGLang's own flags and calls."""

import pytest

from tests import adapters, reference
from tests.checkpoints import prompt
from tests.sglang.engines import engine, generate, tokens_of

IDS = prompt(90)


def complete(llm, *names):
    return generate(llm, [IDS] * len(names), 12, {"lora_path": list(names)})


@pytest.mark.every_version
@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_adapters(tiny, tmp_path, tp_size):
    base = tiny("llama")
    first, second = (adapters.save(base, tmp_path / kind, kind) for kind in adapters.KINDS)
    dora = adapters.save(base, tmp_path / "dora", "plain", use_dora=True)
    expected = [reference.greedy(model, [IDS], 12)[0] for model in (first.merged, base, second.merged)]
    assert len({tuple(tokens) for tokens in expected}) == 3
    with engine(base, lora_paths=[f"first={first.adapter}"], chunked_prefill_size=64, tp_size=tp_size) as llm:
        assert llm.load_lora_adapter("second", str(second.adapter)).success
        for _ in range(2):
            assert tokens_of(outputs := complete(llm, "first", None, "second")) == expected
        assert all(output["meta_info"]["cached_tokens"] for output in outputs)

        # Other weights under the same name and path must not find the cache of the old ones.
        assert llm.unload_lora_adapter("first").success
        for file in second.adapter.iterdir():
            (first.adapter / file.name).write_bytes(file.read_bytes())
        assert llm.load_lora_adapter("first", str(first.adapter)).success
        assert tokens_of(complete(llm, "first")) == expected[2:]

        assert "use_dora" in llm.load_lora_adapter("dora", str(dora.adapter)).error_message
        with pytest.raises(ValueError, match="dora"):
            complete(llm, "dora")
        assert tokens_of(complete(llm, None)) == expected[1:2]
