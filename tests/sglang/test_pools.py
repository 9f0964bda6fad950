"""The memory of SGLang's pools follows their use."""

import itertools

import pytest
import torch

from tests.support.models.checkpoints import prompt
from tests.support.sglang.engines import call, engine, together


@pytest.mark.every_version
@pytest.mark.parametrize("in_a_group", [False, True])
def test_freed_slots_are_used_again_before_new_ones(in_a_group):
    from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
    from sglang.srt.plugins import load_plugins

    load_plugins()
    allocator = TokenToKVPoolAllocator(100, torch.float32, "cpu", None, need_sort=False)
    kept = allocator.alloc(3)
    for _ in range(20):
        slots = allocator.alloc(10)
        assert sorted([*kept.tolist(), *slots.tolist()]) == list(range(1, 14))
        if in_a_group:
            allocator.free_group_begin()
        allocator.free(slots[4:])
        allocator.free(slots[:4])
        if in_a_group:
            allocator.free_group_end()
    assert allocator.available_size() == 97


@pytest.mark.parametrize(("page_size", "longest"), [(16, 96), pytest.param(1, 121, marks=pytest.mark.slow)])
def test_a_request_that_nearly_fills_the_cache_does_not_wait_for_ever(tiny, page_size, longest):
    with engine(tiny("llama"), context_length=128, max_total_tokens=128, page_size=page_size) as llm:
        for length, ignore_eos in itertools.product((10, 86, 96, 105, 121), (True, False)):
            asked = 127 - length
            request = call(prompt(length, seed=length + ignore_eos), max_new_tokens=asked, ignore_eos=ignore_eos)
            (output,) = together(llm, request)
            if length > longest:
                assert "no room in the cache" in str(output)
            elif ignore_eos:
                assert max(asked - 2 * page_size - 3, 1) <= len(output["output_ids"]) <= asked
            else:
                assert output["output_ids"]
