"""The memory of SGLang's pools follows their use."""

import pytest
import torch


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
