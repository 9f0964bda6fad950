"""LoRA adapters that SGLang evicts, replaces and keys its cache by."""

import asyncio

import pytest
from sglang.srt.managers.io_struct import GenerateReqInput, LoadLoRAAdapterReqInput, UnloadLoRAAdapterReqInput

from atom_core.runtime import budget
from tests.support.models import adapters, reference
from tests.support.models.checkpoints import VOCABULARY, prompt
from tests.support.sglang.engines import call, engine, generate, together, tokens_of

IDS = prompt(90)


def complete(llm, *names):
    return generate(llm, [IDS] * len(names), 12, {"lora_path": list(names)})


@pytest.mark.every_version
class TestWithRoomForOne:
    """Each of two adapters evicts the other. Drafts are verified one depth at a time."""

    @pytest.fixture(scope="class")
    def saved(self, tiny, tmp_path_factory):
        root = tmp_path_factory.mktemp("adapters")
        return {
            name: adapters.save(tiny("llama"), root / name, kind)
            for name, kind in zip("ab", adapters.KINDS, strict=True)
        }

    @pytest.fixture(scope="class")
    def llm(self, tiny, saved):
        from sglang.srt.server_args import ServerArgs

        limit = "max_host_loras" if hasattr(ServerArgs, "max_host_loras") else "max_loaded_loras"
        options = {"lora_paths": [f"a={saved['a'].adapter}"], "max_loras_per_batch": 1, limit: 1}
        drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tiny("llama"))}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(budget, "_LOGIT_BYTES", 4 * VOCABULARY * 12)
            with engine(tiny("llama"), **options, **drafts) as llm:
                assert llm.load_lora_adapter("b", str(saved["b"].adapter)).success
                yield llm

    def test_all_who_wait_for_an_evicted_adapter_get_it(self, llm, tiny, saved):
        names = ["a", "a", "b", None, "a", "b", "b", "a"]
        outputs = together(llm, *(call(IDS, {"lora_path": name}) for name in names))
        models = [saved[name].merged if name else tiny("llama") for name in names]
        assert tokens_of(outputs) == [reference.greedy(model, [IDS], 12)[0] for model in models]
        assert outputs[3]["meta_info"]["spec_verify_ct"] < 11

    def test_no_field_names_an_adapters_cache(self, llm, tiny, saved):
        manager = llm.tokenizer_manager

        def ask(ids, **fields):
            request = GenerateReqInput(**call(ids), **fields)
            return llm.loop.run_until_complete(anext(manager.generate_request(request, None)))

        ask([1], lora_path="a")
        adapter_id = manager.lora_registry.get_all_adapters()["a"].lora_id
        for seed, (field, own) in enumerate([("extra_key", None), ("extra_key", "mine"), ("cache_salt", None)], 1):
            ids = prompt(40, seed)
            forged = ask(ids, **{field: (own or "") + adapter_id})
            assert forged["output_ids"] == reference.greedy(tiny("llama"), [ids], 12)[0]
            first, again = (ask(ids, lora_path="a", **{field: own}) for _ in range(2))
            assert first["output_ids"] == reference.greedy(saved["a"].merged, [ids], 12)[0]
            assert first["meta_info"]["cached_tokens"] == 0 < again["meta_info"]["cached_tokens"]

    def test_a_request_that_has_started_keeps_its_version(self, llm, saved):
        manager = llm.tokenizer_manager

        async def replace():
            assert (await manager.unload_lora_adapter(UnloadLoRAAdapterReqInput(lora_name="a"))).success
            other = LoadLoRAAdapterReqInput(lora_name="a", lora_path=str(saved["b"].adapter))
            assert (await manager.load_lora_adapter(other)).success

        async def run():
            stream = await llm.async_generate(**call(IDS, {"lora_path": "a", "stream": True}, max_new_tokens=60, n=2))
            chunks = [await anext(stream)]
            replacing = asyncio.create_task(replace())
            chunks += [chunk async for chunk in stream]
            await replacing
            return [chunk for chunk in chunks if chunk["meta_info"]["finish_reason"]]

        assert tokens_of(llm.loop.run_until_complete(run())) == reference.greedy(saved["a"].merged, [IDS], 60) * 2
        assert tokens_of(complete(llm, "a")) == reference.greedy(saved["b"].merged, [IDS], 12)
