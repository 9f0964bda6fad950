"""The prompt cache on disk, beyond what tests/hosts shows for both hosts."""

import shutil

import pytest

from atom_core.errors import UnsupportedError
from tests.support.marks import slow_except
from tests.support.models import adapters, images
from tests.support.models.checkpoints import prompt
from tests.support.vllm.connectors import KINDS, ask, bits, forget, needs_connectors, on_disk, sampling, through_nixl
from tests.support.vllm.engines import engine

IDS = prompt(150)
IN_PAGES = 144


pytestmark = [pytest.mark.usefixtures("own_cache"), needs_connectors]


def caching(model, root, **options):
    options = {"skip_tokenizer_init": True, "block_size": 16} | options
    return engine(model, kv_transfer_config=on_disk(root), **options)


def files_in(root):
    return sorted(root.rglob("*.bin"))


def test_salts_and_adapters_are_kept_apart_and_a_lost_adapter_leaves_no_file(tiny, tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    base = tiny("llama")
    old, new = (adapters.save(base, tmp_path / str(seed), "varied", seed) for seed in range(2))
    tuned = LoRARequest("tuned", 1, str(tmp_path / "tuned"))
    root = tmp_path / "prompts"

    def publish(version):
        shutil.copytree(version.adapter, tuned.lora_path, dirs_exist_ok=True)

    with caching(base, root, enable_lora=True) as llm:
        publish(old)
        llm.llm_engine.add_request("lost", {"prompt_token_ids": IDS}, SamplingParams(), lora_request=tuned)
        publish(new)
        while llm.llm_engine.has_unfinished_requests():
            outputs = llm.llm_engine.step()
        assert outputs[0].outputs[0].finish_reason == "error"
        forget(llm)
        assert not files_in(root)

        def answer(salt, version):
            if version:
                publish(version)
            inputs = {"prompt_token_ids": IDS} | ({"cache_salt": salt} if salt else {})
            (output,) = llm.generate(inputs, SamplingParams(**sampling()), lora_request=version and tuned)
            forget(llm)
            return output.num_cached_tokens, bits(output)

        cases = [(None, None), ("a", None), ("b", None), (None, old), (None, new)]
        cold = [answer(*case) for case in cases]
        assert [cached for cached, _ in cold] == [0] * len(cases)
        assert [answer(*case) for case in cases] == [(IN_PAGES, expected) for _, expected in cold]


@pytest.mark.slow
def test_weights_that_one_rank_cannot_read_leave_no_file(tiny, tmp_path):
    from atom_vllm.failures import FailedRequestsError

    def fault_on_one_rank(worker):
        if worker.rank == 1:
            worker.model_runner.model.core.files._damaged = "model.safetensors"

    with caching(tiny("llama"), tmp_path, tensor_parallel_size=2, max_num_batched_tokens=32, max_num_seqs=4) as llm:
        ask(llm, IDS)
        forget(llm)
        sound = files_in(tmp_path)
        assert len(sound) == 2 * IN_PAGES // 16
        llm.collective_rpc(fault_on_one_rank)
        with pytest.raises(FailedRequestsError):
            ask(llm, prompt(150, seed=1))
        forget(llm)
    assert files_in(tmp_path) == sound


@pytest.mark.slow
def test_the_size_limit_takes_the_end_of_a_prompt_before_its_start(tiny, tmp_path):
    options = {"skip_tokenizer_init": True, "block_size": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    with engine(tiny("llama"), kv_transfer_config=on_disk(tmp_path, max_bytes=50_000), **options) as llm:
        for token_ids in (IDS[:40], IDS, IDS):
            output = ask(llm, token_ids)
            forget(llm)
    assert 2 < len(files_in(tmp_path)) < IN_PAGES // 16
    assert output.num_cached_tokens >= 16 * (len(files_in(tmp_path)) - 1)


@pytest.mark.parametrize("kind", slow_except([], KINDS))
def test_each_kind_of_cache_comes_back_with_the_same_bits(tiny, tmp_path, kind):
    name, options = KINDS[kind]
    ids = prompt(330)
    longer = ids + prompt(90, seed=1)
    options = options | {"max_model_len": 512, "enable_prefix_caching": True}
    with caching(tiny(name), tmp_path / "unused", **options) as llm:
        expected = bits(ask(llm, longer))
    with caching(tiny(name), tmp_path, **options) as llm:
        cold = ask(llm, ids)
        forget(llm)
    with caching(tiny(name), tmp_path, **options) as llm:
        for token_ids, answer in ((ids, bits(cold)), (longer, expected)):
            warm = ask(llm, token_ids)
            assert warm.num_cached_tokens >= 256
            assert bits(warm) == answer
            forget(llm)


@pytest.mark.slow
def test_the_log_says_once_that_a_head_stays_unused(tmp_path, caplog, monkeypatch):
    from atom_vllm.log import logger
    from tests.support.models import heads

    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    model = heads.WithHead("glm4-moe").save(tmp_path / "model")
    with caplog.at_level("INFO", logger.name), caching(model, tmp_path / "prompts"):
        assert caplog.text.count("leaves the MTP head") == 1


@pytest.mark.slow
def test_images_are_kept_apart(tiny, tmp_path):
    from vllm import SamplingParams

    model = images.save(tiny("qwen2.5-vl"), tmp_path)
    first = images.PICTURES[0]
    with caching(model, tmp_path / "prompts", skip_tokenizer_init=False, block_size=4) as llm:

        def answer(picture):
            (output,) = llm.chat(images.messages([images.url(picture)]), SamplingParams(**sampling()))
            forget(llm)
            return output

        cold = [answer(picture) for picture in (first, first.rotate(180))]
        warm = [answer(picture) for picture in (first, first.rotate(180))]
    assert bits(cold[0]) != bits(cold[1])
    assert list(map(bits, warm)) == list(map(bits, cold))
    assert cold[1].num_cached_tokens < len(cold[1].prompt_token_ids) - 4 <= warm[1].num_cached_tokens


@pytest.mark.slow
def test_the_check_of_a_newer_release_passes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("atom_core.hosting.releases.version", lambda _: "9.0.0")
    for _ in range(2):
        with caching(tiny("llama"), tmp_path) as llm:
            output = ask(llm, IDS)
    assert output.num_cached_tokens == IN_PAGES


def test_what_a_connector_cannot_do_is_refused(tiny, tmp_path, monkeypatch):
    disk = on_disk(tmp_path)
    draft = {"method": "draft_model", "model": str(tiny("llama")), "num_speculative_tokens": 2}
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "0.0.0.0")
    for name, transfer, options, message in [
        ("llama", disk | {"kv_connector": "ExampleConnector"}, {}, "the KV connector ExampleConnector"),
        ("llama", disk | {"kv_connector_extra_config": {}}, {}, "offloading to memory"),
        ("llama", on_disk(tmp_path, fs_backend="gds"), {}, "with fs_backend"),
        ("llama", on_disk(tmp_path, blocks_per_chunk=2), {}, "with blocks_per_chunk"),
        ("llama", on_disk(tmp_path, max_bytes="1G"), {}, "max_bytes to be a whole number"),
        ("llama", on_disk(tmp_path / "file"), {}, "cannot keep a prompt cache in"),
        ("llama", disk, {"pipeline_parallel_size": 2}, "with PP"),
        ("llama", disk, {"speculative_config": draft}, "speculation by draft_model"),
        ("llama", disk, {"prefix_caching_hash_algo": "xxhash"}, "hashes that may collide"),
        ("llama", disk, {"runner": "pooling"}, "a model that embeds"),
        ("phi3-longrope", disk, {"max_model_len": 512}, "a RoPE that changes"),
        ("llama", through_nixl("kv_both", transfer_mode="push"), {}, "with transfer_mode"),
        ("llama", through_nixl("kv_both"), {}, "no network interface with the address 0.0.0.0"),
    ]:
        starting = engine(tiny(name), kv_transfer_config=transfer, skip_tokenizer_init=True, **options)
        with pytest.raises(UnsupportedError, match=message), starting:
            pass
