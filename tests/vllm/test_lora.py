"""LoRA adapters whose files change, and vLLM's routes that load them."""

import shutil

import httpx
import pytest

from tests.support import servers
from tests.support.models import adapters, pooling, reference
from tests.support.models.checkpoints import prompt
from tests.support.vllm.engines import SERVER_FLAGS, engine, metric

IDS = prompt(40)


def greedy(*models):
    return [reference.greedy(model, [IDS], 12)[0] for model in models]


class Steps:
    """An engine that a test steps by hand."""

    def __init__(self, llm):
        self.engine = llm.llm_engine
        self.finished = {}

    def add(self, name, token_ids, max_tokens, lora_request=None):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        self.engine.add_request(name, {"prompt_token_ids": token_ids}, sampling, lora_request=lora_request)

    def step(self):
        self.finished |= {output.request_id: output.outputs[0] for output in self.engine.step() if output.finished}

    def finish(self):
        while self.engine.has_unfinished_requests():
            self.step()


@pytest.mark.every_version
def test_an_adapter_that_changes_harms_no_other_request(tiny, tmp_path, monkeypatch):
    from vllm.lora.request import LoRARequest

    base = tiny("llama")
    old, new = (adapters.save(base, tmp_path / str(seed), "varied", seed) for seed in range(2))
    (expected_old,), (expected_new,) = (reference.greedy(one.merged, [IDS], 60) for one in (old, new))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atom_core.checkpoint.hub._listing", lambda *_: pytest.fail("asked the hub"))
    tuned = LoRARequest("tuned", 1, "adapters/tuned")

    def publish(version):
        shutil.copytree(version.adapter, tuned.lora_path, dirs_exist_ok=True)

    options = {"block_size": 16, "num_gpu_blocks_override": 10, "max_model_len": 128, "disable_log_stats": False}
    with engine(base, skip_tokenizer_init=True, enable_lora=True, max_loras=1, **options) as llm:
        steps = Steps(llm)

        # A version that is replaced before it was ever loaded fails its request, and leaves no pages behind.
        publish(old)
        steps.add("lost", IDS, 60, tuned)
        publish(new)
        steps.finish()
        assert "changed while the request waited" in steps.finished["lost"].stop_reason

        # A request keeps its version through a preemption, while the next version takes the only slot.
        publish(old)
        steps.add("base", [1] * 4, 120)
        steps.add("old", IDS, 60, tuned)
        for _ in range(5):
            steps.step()
        publish(new)
        steps.add("new", IDS[:4], 2, tuned)
        steps.finish()
        assert metric(llm, "vllm:num_preemptions")
        assert list(steps.finished["old"].token_ids) == expected_old

        # Requests that wait keep an adapter that is evicted meanwhile, though its files are gone.
        steps.add("other", IDS, 3, LoRARequest("other", 2, str(old.adapter)))
        shutil.rmtree("adapters")
        steps.add("waiting", IDS, 60, tuned)
        steps.finish()
        assert steps.engine.list_loras() == {2}
        assert list(steps.finished["waiting"].token_ids) == expected_new


@pytest.mark.slow
def test_loading_and_unloading_on_a_server_under_tp(tiny, tmp_path):
    import openai

    base = tiny("llama")
    first, second = (adapters.save(base, tmp_path / kind, kind) for kind in adapters.KINDS)
    flags = (base, *SERVER_FLAGS, "-tp", 2, "--enable-lora", "--lora-modules", f"tuned={first.adapter}")
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with servers.server("vllm", *flags, log=tmp_path / "log", ready="startup complete", **variables) as client:

        def complete(model):
            options = {"temperature": 0, "max_tokens": 12, "extra_body": {"return_token_ids": True}}
            return client.completions.create(model=model, prompt=IDS, **options).choices[0].token_ids

        def post(route, **body):
            return httpx.post(str(client.base_url.join(route)), json=body).status_code

        assert [complete("tuned"), complete("model")] == greedy(first.merged, base)
        assert post("unload_lora_adapter", lora_name="tuned") == 200
        with pytest.raises(openai.NotFoundError):
            complete("tuned")
        assert post("load_lora_adapter", lora_name="tuned", lora_path=str(base)) == 400
        assert post("load_lora_adapter", lora_name="tuned", lora_path=str(second.adapter)) == 200
        assert [complete("tuned")] == greedy(second.merged)


def test_a_lost_adapter_leaves_no_pages_in_an_embedders_cache(tmp_path):
    from vllm.lora.request import LoRARequest

    from atom_vllm.failures import FailedRequestsError

    base = pooling.save("qwen3-embedding", tmp_path / "base")
    saved = adapters.save(base, tmp_path, "varied")
    tuned = LoRARequest("tuned", 1, str(saved.adapter))
    with engine(base, enable_lora=True, block_size=16, max_model_len=None) as llm:

        def embed():
            return llm.embed({"prompt_token_ids": IDS}, lora_request=tuned, use_tqdm=False)[0].outputs.embedding

        before = embed()
        llm.reset_prefix_cache()
        llm.llm_engine.remove_lora(1)
        away = saved.adapter.rename(tmp_path / "away")
        with pytest.raises(FailedRequestsError, match="LoRA adapter"):
            embed()
        away.rename(saved.adapter)
        assert embed() == before
