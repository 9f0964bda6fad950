"""A token's logits depend on the tokens before it, and not on the batch, the chunks, the threads or drafts."""

import functools
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.decoding.sampler import SamplerOptions
from atom_core.kernels.cpu import native
from atom_core.models.base.lora import load_lora
from atom_core.runtime.sampling import Sampling
from atom_core.standalone.pages import PagePool, page_size_for
from tests.support.marks import slow_except
from tests.support.models import adapters
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY
from tests.support.strategies import seeds

ISAS = [isa for isa in native.runnable_isas() if isa in (native.runnable_isas()[0], "avx2")]
QUICK = ["llama", "gemma3", "qwen3-moe", "deepseek-v3", "qwen3-next"]
NEW_TOKENS = 12
PAGES_EACH = 8
NO_LORAS = [None] * 4


@pytest.fixture(scope="module")
def model_of(tiny):
    @functools.lru_cache(maxsize=1)
    def load(name, isa, quantize):
        with mock.patch.dict(os.environ, ATOM_CPU_ISA=isa, ATOM_QUANTIZE=quantize):
            return Runner(tiny(name), torch.bfloat16).model

    return load


class Host:
    """Keeps every row of logits, by its request and its position."""

    def __init__(self, model, threads, may_draft, loras):
        self.loras = loras
        model.kernels.threads = threads
        self.page_size = page_size_for(model)
        self.pool = PagePool(model, 4 * PAGES_EACH, self.page_size, state_by_page=True)
        self.loop = DecodeLoop(model, self.pool.groups, SamplerOptions(reports_logits=True), may_draft=may_draft)
        self.asked = np.arange(model.vocab_size)
        self.logits = {}

    def request(self, index, ids, num_prompt_tokens, shared_pages=0):
        """Its first pages may be those of request 0, which then hold its first tokens."""
        pages = [*range(shared_pages), *range(index * PAGES_EACH + shared_pages, (index + 1) * PAGES_EACH)]
        return Request(
            ids,
            num_prompt_tokens,
            num_prompt_tokens + NEW_TOKENS,
            [pages] * len(self.pool.groups),
            num_computed=shared_pages * self.page_size,
            row=index,
            sampling=Sampling(temperature=0.7 * (index % 2), seed=index),
            asked=self.asked,
            scope="all",
            lora=self.loras[index],
        )

    def step(self, work, may_burst=False):
        lengths = [one.request.length for one in work]
        for one, length, outcome in zip(work, lengths, self.loop.step(work, may_burst), strict=True):
            assert not outcome.fault
            for position, (token, row) in enumerate(zip(outcome.tokens, outcome.logprobs, strict=True), length):
                self.logits[one.request.row, position] = (token, row.values.numpy().tobytes())


def alone(model, prompts, loras=NO_LORAS):
    """Each in turn, on one thread: its prompt at once, and then a token at a time."""
    host = Host(model, threads=1, may_draft=False, loras=loras)
    for index, ids in enumerate(prompts):
        request = host.request(index, ids, len(ids))
        host.step([Work(request, len(ids))])
        while request.length < request.max_length:
            host.step([Work(request, 1)])
    return host.logits


def churned(model, prompts, expected, random, loras=NO_LORAS):
    """In random batches and chunks, with prefix hits, preemptions, bursts, and drafts that are mostly right."""
    host = Host(model, threads=int(random.choice([2, 3, 16, 67])), may_draft=True, loras=loras)
    first = host.request(0, prompts[0], len(prompts[0]))
    hit_pages = (min(map(len, prompts)) - 1) // host.page_size
    for _ in range(hit_pages):  # a page at a time, so that each has its recurrent state
        host.step([Work(first, host.page_size)])
    running = [first]
    for index, ids in enumerate(prompts[1:], 1):
        running.append(host.request(index, ids, len(ids), shared_pages=int(random.integers(hit_pages + 1))))

    def next_work(request):
        left = request.length - request.num_computed
        if left > 1 or request.length == request.num_prompt_tokens:
            return Work(request, min(left, int(random.choice([1, 2, 7, 30, 200]))))
        positions = range(request.length, request.max_length - 1)[: random.choice([0, 0, 1, 3, 9])]
        drafts = [expected[request.row, at][0] if random.random() < 0.8 else 1 for at in positions]
        return Work(request, 1 + len(drafts), drafts)

    while running:
        host.step([next_work(one) for one in running if random.random() < 0.8], may_burst=random.random() < 0.2)
        running = [one for one in running if one.length < one.max_length]
        for place, one in enumerate(running):
            if one.row > 0 and random.random() < 0.03:
                running[place] = host.request(one.row, one.token_ids[: one.length], one.num_prompt_tokens)
    return host.logits


@pytest.mark.parametrize("quantize", ["", "int4"], ids=["bfloat16", "int4"])
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", slow_except(QUICK, ONE_OF_EACH_FAMILY))
@settings(max_examples=3, phases=[Phase.generate])  # a seed does not shrink
@given(common=st.sampled_from([200, 0, 70, 300]), seed=seeds)
def test_logits_and_tokens_are_equal_bit_for_bit(model_of, name, isa, quantize, common, seed):
    model = model_of(name, isa, quantize)
    random = np.random.default_rng(seed)
    common = min(common, (model.max_length or 512) - NEW_TOKENS - 4)
    prefix = random.integers(3, 40, common).tolist()
    prompts = [prefix + random.integers(3, 40, length).tolist() for length in (3, 1, 2, 3)]
    expected = alone(model, prompts)
    actual = churned(model, prompts, expected, random)
    assert actual.keys() == expected.keys()
    assert [place for place in expected if actual[place] != expected[place]] == []


@pytest.mark.parametrize("quantize", ["", "int4"], ids=["bfloat16", "int4"])
@pytest.mark.parametrize(
    "name", slow_except(["llama", "deepseek-v3"], ["llama", "qwen3-moe", "deepseek-v3", "qwen3-next"])
)
def test_no_adapter_changes_the_bits_of_another_request(model_of, tiny, tmp_path, name, quantize):
    model = model_of(name, ISAS[0], quantize)
    recipes = [
        {"target_modules": "all-linear"},
        {"target_modules": ["o_proj", *adapters.BOTH_ENDS], "use_dora": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm", "q_norm", "k_norm"]},
    ]
    trained = [adapters.train(tiny(name), tmp_path / str(i), **recipe) for i, recipe in enumerate(recipes)]
    loras = [None, *(load_lora(model, one.adapter) for one in trained)]
    random = np.random.default_rng(0)
    prompts = [random.integers(3, 40, length).tolist() for length in (3, 70, 41, 9)]
    expected = alone(model, prompts, loras)
    for _ in range(3):
        actual = churned(model, prompts, expected, random, loras)
        assert [place for place in expected if actual[place] != expected[place]] == []
