"""A prefill engine and a decode engine on loopback. tests/nodes has them as servers on two machines."""

import contextlib
import json
import os
import signal
import threading
import time
from unittest import mock

import psutil
import pytest

from benchmarks.processes import free_port
from tests.support import servers
from tests.support.marks import slow_except
from tests.support.models import adapters, checkpoints, images
from tests.support.models.checkpoints import prompt
from tests.support.vllm.connectors import KINDS, PREFILL, ask, bits, needs_connectors, sampling, through_nixl
from tests.support.vllm.engines import engine, generate, metric

IDS = prompt(150)
RECEIVED = "vllm:external_prefix_cache_hits"
pytestmark = [pytest.mark.usefixtures("own_cache"), needs_connectors]


@contextlib.contextmanager
def pair(model, policy="fail", decode_model=None, extra=None, **options):
    """The prefill engine has a process of its own, since vLLM keeps one connector in each."""
    options = {"skip_tokenizer_init": True, "block_size": 16, "disable_log_stats": False} | options
    before = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port())))
        producer = through_nixl("kv_producer", **extra or {})
        prefill = stack.enter_context(engine(model, in_process=False, kv_transfer_config=producer, **options))
        prefill.process = max(set(psutil.Process().children()) - before, key=psutil.Process.num_threads)
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        consumer = through_nixl("kv_consumer", policy, **extra or {})
        yield prefill, stack.enter_context(engine(decode_model or model, kv_transfer_config=consumer, **options))


def prefilled(llm, token_ids, **changes):
    """As a router would pass them on."""
    return json.loads(json.dumps(ask(llm, token_ids, PREFILL, **changes).kv_transfer_params))


def signed(params):
    """With the checksum that a faulty prefill server would have given them."""
    import msgspec

    from atom_vllm.connectors import handoff

    return params | {"atom_checksum": msgspec.convert(params, handoff._Handoff).checksum()}


def alone(llm, token_ids):
    answer = bits(ask(llm, token_ids))
    assert llm.reset_prefix_cache()
    return answer


def test_only_the_pages_of_the_same_prompt_are_taken_and_only_once(tiny):
    from vllm.exceptions import VLLMValidationError

    tuning = {"ucx_backend_params": {"engine_config": "MAX_RMA_RAILS=1"}}
    with pair(tiny("llama"), extra=tuning) as (prefill, decode):
        assert not servers.beyond_loopback([prefill.process])
        other_ids = prompt(150, seed=1)
        expected = alone(decode, IDS)
        expected_other = alone(decode, other_ids)

        def received(token_ids, params, answer):
            before = metric(decode, RECEIVED)
            assert bits(ask(decode, token_ids, params)) == answer
            assert decode.reset_prefix_cache()
            return metric(decode, RECEIVED) - before

        params = prefilled(prefill, IDS)
        for change, message in [
            ({"remote_block_ids": [[1]]}, "changed on their way"),
            ({"tp_size": 2}, "changed on their way"),
            ({"remote_port": "x"}, "cannot read kv_transfer_params"),
        ]:
            with pytest.raises(VLLMValidationError, match=message):
                ask(decode, IDS, params | change)
        with pytest.raises(VLLMValidationError, match="cannot read kv_transfer_params"):
            ask(decode, IDS, {"do_remote_prefill": True})
        for change in ({"atom_pages": []}, {"atom_pages": [[[]]]}, {"atom_pages": [[]]}, {"tp_size": 2}):
            with pytest.raises(VLLMValidationError, match="lack a checksum for each page"):
                ask(decode, IDS, signed(params | change))
        (pages,) = params["remote_block_ids"]
        for tables in ([], [pages[1:]], [[*pages, 1]], [pages, pages]):
            assert received(IDS, signed(params | {"remote_block_ids": tables, "atom_pages": [tables]}), expected) == 0
        assert received(other_ids, params, expected_other) == 0
        assert received(IDS, params, expected) == len(IDS) - 1
        assert received(IDS, params, expected) == 0

        # For its logprobs, the prefill engine also computes the last token, which here begins a page.
        ids = IDS[:145]
        expected = alone(decode, ids)
        assert received(ids, prefilled(prefill, ids, prompt_logprobs=0), expected) == 0


@pytest.mark.parametrize("kind", slow_except([], KINDS))
def test_each_kind_of_cache_arrives_with_the_same_bits(tiny, kind):
    name, options = KINDS[kind]
    long = prompt(330)  # the window of its last token begins just before a page
    prompts = [prompt(length, seed=length) for length in (1, 2, 16, 17, 33)] + [long]
    options = options | {"max_model_len": 512, "enable_prefix_caching": True}
    with pair(tiny(name), **options) as (prefill, decode):
        expected = list(map(bits, generate(decode, prompts, **sampling())))
        expected_longer = bits(ask(decode, long + IDS))
        assert decode.reset_prefix_cache()
        assert [bits(ask(decode, ids, prefilled(prefill, ids))) for ids in prompts] == expected
        assert metric(decode, RECEIVED) >= sum(len(ids) - 1 for ids in prompts)
        # Both now have the start of this one.
        assert bits(ask(decode, long + IDS, prefilled(prefill, long + IDS))) == expected_longer


@pytest.mark.slow
def test_a_prompt_with_images_arrives(tiny, tmp_path):
    from vllm import SamplingParams

    messages = images.messages(map(images.url, images.PICTURES))
    with pair(images.save(tiny("qwen2.5-vl"), tmp_path), skip_tokenizer_init=False) as (prefill, decode):
        (expected,) = decode.chat(messages, SamplingParams(**sampling()))
        assert decode.reset_prefix_cache()
        (first,) = prefill.chat(messages, SamplingParams(**sampling(PREFILL)))
        (output,) = decode.chat(messages, SamplingParams(**sampling(first.kv_transfer_params)))
        assert metric(decode, RECEIVED) == len(output.prompt_token_ids) - 1
        last = {"prompt_token_ids": [*IDS[:5], checkpoints.IMAGE], "multi_modal_data": {"image": images.PICTURES[0]}}
        assert prefill.generate(last, SamplingParams(**sampling(PREFILL)))[0].kv_transfer_params is None
    assert bits(output) == bits(expected)


@pytest.mark.slow
def test_a_batch_with_adapters_arrives_in_a_small_cache(tiny, tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    tuned = LoRARequest("tuned", 1, str(adapters.save(tiny("llama"), tmp_path, "varied").adapter))
    inputs = [{"prompt_token_ids": prompt(30 + seed, seed)} for seed in range(6)]
    loras = [tuned, None] * 3

    def answers(llm, each_params, loras):
        options = [SamplingParams(**sampling(params, max_tokens=80)) for params in each_params]
        return llm.generate(inputs, options, lora_request=loras)

    with pair(tiny("llama"), enable_lora=True, num_gpu_blocks_override=24) as (prefill, decode):
        expected = list(map(bits, answers(decode, [None] * 6, loras)))
        for prefilled_with, is_received in ((loras, True), (loras[::-1], False)):
            assert decode.reset_prefix_cache()
            before = metric(decode, RECEIVED)
            handoffs = [output.kv_transfer_params for output in answers(prefill, [PREFILL] * 6, prefilled_with)]
            assert list(map(bits, answers(decode, handoffs, loras))) == expected
            assert (metric(decode, RECEIVED) > before) == is_received
        assert metric(decode, "vllm:num_preemptions")


@pytest.mark.slow
def test_other_weights_are_refused(tiny, tmp_path):
    from vllm.exceptions import VLLMValidationError

    other = checkpoints.copy(tiny("llama"), tmp_path)
    name = "model.layers.0.self_attn.v_proj.weight"
    checkpoints.edit_tensors(other, lambda tensors: tensors.update({name: -tensors[name]}))
    with pair(tiny("llama"), decode_model=other) as (prefill, decode):
        params = prefilled(prefill, IDS)
        with pytest.raises(VLLMValidationError, match=r"differs in: weights\."):
            ask(decode, IDS, params)


@pytest.mark.slow
def test_pages_that_are_no_longer_kept_are_computed_again(tiny):
    with pair(tiny("llama"), "recompute", extra={"kv_lease_duration": 1}) as (prefill, decode):
        expected = alone(decode, IDS)
        params = prefilled(prefill, IDS)
        time.sleep(1.5)
        output = ask(decode, IDS, params)
    assert (bits(output), output.num_cached_tokens) == (expected, 0)


@pytest.mark.slow
def test_pages_that_were_read_and_then_reused_are_computed_again(tiny):
    with pair(tiny("llama"), "recompute", num_gpu_blocks_override=18) as (prefill, decode):
        expected = alone(decode, IDS)
        params = prefilled(prefill, IDS)
        assert bits(ask(decode, IDS, params)) == expected
        assert decode.reset_prefix_cache()
        ask(prefill, prompt(230, seed=1))
        # It now stands for a second decode server, to which a router turns with the same parameters.
        decode.llm_engine.engine_core.engine_core.scheduler._handoffs._used.clear()
        output = ask(decode, IDS, params)
        assert metric(decode, RECEIVED) == 2 * (len(IDS) - 1)
    assert bits(output) == expected


@pytest.mark.slow
def test_other_requests_go_on_while_pages_are_checked(tiny, monkeypatch):
    from vllm import SamplingParams

    from atom_vllm.connectors import page_checksums

    has_begun = threading.Event()
    may_end = threading.Event()
    checksum = page_checksums._checksum

    def held_checksum(*arguments):
        has_begun.set()
        assert may_end.wait(120)
        return checksum(*arguments)

    with pair(tiny("llama")) as (prefill, decode):

        def finished():
            return [output.request_id for output in decode.llm_engine.step() if output.finished]

        monkeypatch.setattr(page_checksums, "_checksum", held_checksum)
        options = SamplingParams(**sampling(prefilled(prefill, IDS), max_tokens=1))
        decode.llm_engine.add_request("fetched", {"prompt_token_ids": IDS}, options)
        servers.wait_until(lambda: not finished() and has_begun.is_set(), 60)
        decode.llm_engine.add_request("other", {"prompt_token_ids": IDS[:5]}, SamplingParams(max_tokens=1))
        servers.wait_until(lambda: finished() == ["other"], 60)
        may_end.set()
        servers.wait_until(lambda: finished() == ["fetched"], 60)


@pytest.mark.slow
def test_a_frozen_prefill_engine_holds_up_no_request_for_ever(tiny):
    from atom_vllm.failures import FailedRequestsError

    with pair(tiny("llama"), "recompute", num_gpu_blocks_override=18) as (prefill, decode):
        short = prompt(60, seed=1)
        expected = alone(decode, IDS)
        expected_short = alone(decode, short)
        ask(decode, IDS[:5], prefilled(prefill, IDS[:5]))  # connects them
        params = prefilled(prefill, IDS)
        params_short = prefilled(prefill, short)
        handoffs = decode.llm_engine.engine_core.engine_core.scheduler._handoffs
        handoffs._lease_seconds = 0
        prefill.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(FailedRequestsError, match="could not get this prompt's cache"):
                ask(decode, IDS, params)
            # That transfer still holds 10 of the 17 pages.
            assert bits(ask(decode, short, params_short)) == expected_short
            with pytest.raises(FailedRequestsError, match="no room for this request"):
                ask(decode, IDS)
            assert bits(ask(decode, short)) == expected_short
        finally:
            prefill.process.send_signal(signal.SIGCONT)

        def has_freed_the_pages():
            decode.llm_engine.step()
            return decode.reset_prefix_cache()

        servers.wait_until(has_freed_the_pages, 60)
        handoffs._lease_seconds = 30
        before = metric(decode, RECEIVED)
        assert bits(ask(decode, IDS, prefilled(prefill, IDS))) == expected
        assert metric(decode, RECEIVED) - before == len(IDS) - 1
