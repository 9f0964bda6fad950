"""The decode loop, as a host drives it."""

import math

import numpy as np
import pytest
import torch

from atom_core import Runner
from atom_core.decoding import loop as loop_module
from atom_core.decoding.forward import forward
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.prompt_logprobs import joined
from atom_core.decoding.request import PromptQuery, Request, Work
from atom_core.kernels.cpu import native
from atom_core.layers.attention.gqa import Attention
from atom_core.runtime.sampling import TOP, Fault, Sampling
from atom_core.standalone.pages import PagePool
from tests.support.marks import slow_except
from tests.support.models import reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY, TINY, prompt

PAGE_SIZE = 16
PAGES_EACH = 4


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(loop_module, "BURST_SECONDS", math.inf)


class Host:
    def __init__(self, folder):
        self.model = Runner(folder, torch.float32).model
        self.pool = PagePool(self.model, 8 * PAGES_EACH, PAGE_SIZE, state_by_page=True)
        self.loop = DecodeLoop(self.model, self.pool.groups, may_draft=False)
        self._num_requests = 0

    def add(self, ids, max_tokens=20, num_pages=PAGES_EACH, **fields):
        """A request that has its first token, and the outcome of its prompt."""
        first = self._num_requests * PAGES_EACH
        self._num_requests += 1
        pages = [range(first, first + num_pages)] * len(self.pool.groups)
        request = Request(ids, len(ids), len(ids) + max_tokens, pages, **{"sampling": Sampling()} | fields)
        self.loop.step([Work(request, len(ids) // 2)])
        (outcome,) = self.loop.step([Work(request, len(ids) - request.num_computed)], may_burst=True)
        assert len(outcome.tokens) == 1
        return request, outcome

    def burst(self, *requests):
        return self.loop.step([Work(request, 1) for request in requests], may_burst=True)


def output_of(request):
    return request.token_ids[request.num_prompt_tokens : request.length].tolist()


@pytest.mark.parametrize("name", slow_except(["llama", "deepseek-v32", "qwen3-next", "gemma4"], ONE_OF_EACH_FAMILY))
def test_a_burst_is_one_native_call_for_each_token(tiny, name, monkeypatch):
    host = Host(tiny(name))
    prompts = [prompt(9), prompt(21, seed=1)]
    rules = Sampling(repetition_penalty=1 + 1e-7, temperature=1, top_k=1, top_p=0.9)
    requests = [host.add(ids, sampling=rules, asked=np.array([TOP]))[0] for ids in prompts]
    for _ in range(2):  # the second is recorded
        host.loop.step([Work(request, 1) for request in requests])
    calls = []
    run = native.Library.run
    monkeypatch.setattr(native.Library, "run", lambda *arguments: calls.append(1) or run(*arguments))
    outcomes = host.burst(*requests)

    assert len(calls) == 17
    for ids, request, outcome in zip(prompts, requests, outcomes, strict=True):
        expected = reference.logits(tiny(name), ids + output_of(request))[len(ids) - 1 : -1].log_softmax(1).max(1)
        assert output_of(request) == expected.indices.tolist()
        assert outcome.tokens == output_of(request)[3:]
        torch.testing.assert_close(joined(outcome.logprobs).values[:, 1], expected.values[3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_burst_draws_what_single_steps_do(tiny, monkeypatch, kernels):
    monkeypatch.setenv("ATOM_KERNELS", kernels)
    host = Host(tiny("qwen3-next"))
    rules = Sampling(temperature=1.3, top_p=0.95, frequency_penalty=0.4, seed=5)
    at_once, in_steps, beside_a_prompt = (host.add(prompt(9), sampling=rules)[0] for _ in range(3))
    host.burst(at_once)
    other = Request(prompt(40), 40, 41, [range(28, 32)] * 2, sampling=Sampling())
    for _ in range(19):
        host.loop.step([Work(in_steps, 1)])
        host.loop.step([Work(other, 2), Work(beside_a_prompt, 1)], may_burst=True)
    assert len(set(output_of(at_once))) > 10
    assert output_of(at_once) == output_of(in_steps) == output_of(beside_a_prompt)


def test_what_ends_a_burst(tiny, monkeypatch):
    host = Host(tiny("llama"))
    ids = prompt(9)
    rules = Sampling(presence_penalty=100)
    free, _ = host.add(ids, sampling=rules)
    assert len(host.burst(free)[0].tokens) == 19

    stopping, _ = host.add(ids, sampling=rules, stop_tokens={output_of(free)[4]})
    cramped, _ = host.add(ids, sampling=rules, num_pages=1)
    assert [outcome.tokens for outcome in host.burst(stopping, cramped)] == [output_of(free)[1:5]] * 2
    assert host.burst(cramped)[0].tokens == output_of(free)[5:8]

    masked, _ = host.add(ids)
    only_five = np.array([[1 << 5]], np.int32)
    assert host.loop.step([Work(masked, 1, masks=only_five)], may_burst=True)[0].tokens == [5]
    monkeypatch.setattr(loop_module, "BURST_SECONDS", 0)
    assert len(host.burst(masked)[0].tokens) == 1


def test_a_fault_within_a_burst_waits_for_the_next_step(tiny):
    host = Host(tiny("llama"))
    doomed, _ = host.add(prompt(9), sampling=Sampling(allowed_tokens=[7], bad_words=[[7] * 4]))
    sound, _ = host.add(prompt(5))
    first, _ = host.burst(doomed, sound)
    assert (first.tokens, first.fault) == ([7, 7], None)
    second, _ = host.burst(doomed, sound)
    assert (second.tokens, second.fault) == ([], Fault.ALL_BANNED)
    assert [output_of(sound)] == reference.greedy(tiny("llama"), [prompt(5)], 20)


def test_the_logprobs_of_a_prompt_over_its_chunks(tiny):
    ids = prompt(30)
    listed = np.arange(2 * 26).reshape(26, 2)
    queries = [PromptQuery(0, np.array([TOP])), PromptQuery(3, listed), PromptQuery(29, np.array([TOP]))]
    _, outcome = Host(tiny("llama")).add(ids, prompt_queries=queries)
    expected = reference.logits(tiny("llama"), ids)[:-1].log_softmax(1)
    top, of_listed, empty = (answer for _, answer in outcome.prompt_logprobs)
    assert top.tokens.tolist() == [list(pair) for pair in zip(ids[1:], expected.argmax(1).tolist(), strict=True)]
    torch.testing.assert_close(top.values, expected.gather(1, top.tokens.long()), atol=1e-4, rtol=0)
    torch.testing.assert_close(of_listed.values[:, 1:], expected[3:].gather(1, torch.tensor(listed)), atol=1e-4, rtol=0)
    assert empty.values.shape == (0, 2)


def hidden_of_a_mixed_step(host, wanted=None):
    """A prompt's second chunk, a whole prompt, and a chunk that goes on past its prompt's end: 30 tokens."""
    work = []
    for index, (prompt_length, start, end) in enumerate([(40, 26, 40), (10, 0, 10), (20, 17, 23)]):
        pages = [range(index * PAGES_EACH, (index + 1) * PAGES_EACH)] * len(host.pool.groups)
        request = Request(prompt(end, seed=index), prompt_length, end + 1, pages)
        if start:
            forward(host.model, host.pool.groups, [Work(request, start)], wanted=None if wanted is None else [])
        request.num_computed = start
        work.append(Work(request, end - start))
    return forward(host.model, host.pool.groups, work, wanted=wanted).hidden.clone()


@pytest.mark.parametrize("name", slow_except(["llama", "gemma3", "deepseek-v3"], TINY))
def test_unread_tokens_change_no_bit_of_the_wanted_ones_or_of_the_cache(tiny, name):
    host = Host(tiny(name))
    results = []
    for wanted in (None, [13, 23, 29], [0, 14, 15], [26, 27, 28]):  # the last is replayed
        for cache in host.pool.tensors:
            cache.zero_()
        results.append((hidden_of_a_mixed_step(host, wanted), [cache.clone() for cache in host.pool.tensors]))
        rows = wanted or slice(None)
        assert results[-1][0][rows].equal(results[0][0][rows])
        assert all(map(torch.equal, results[-1][1], results[0][1]))


def test_an_attention_that_changes_its_keys_in_its_own_way_takes_every_token(tiny):
    class Doubling(Attention):
        def attend(self, queries, keys, values, angles, step):
            self.context.kernels.scale(keys, keys, 2.0)
            return super().attend(queries, keys, values, angles, step)

    host = Host(tiny("llama"))
    for layer in host.model.model.layers.values():
        layer.self_attn.__class__ = Doubling
    assert hidden_of_a_mixed_step(host, [29])[29].equal(hidden_of_a_mixed_step(host)[29])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_the_last_layer_attends_only_for_the_wanted_tokens(tiny, monkeypatch, name, backend):
    monkeypatch.setenv("ATOM_KERNELS", backend)
    host = Host(tiny(name))
    whole = hidden_of_a_mixed_step(host)
    sizes = []
    *_, last_layer = host.model.model.layers.values()
    for module in (last_layer.self_attn, last_layer.mlp):
        module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    torch.testing.assert_close(hidden_of_a_mixed_step(host, [4, 29])[[4, 29]], whole[[4, 29]], atol=1e-4, rtol=0)
    assert sizes == [2, 2]
