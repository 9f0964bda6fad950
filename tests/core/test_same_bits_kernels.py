"""A kernel gives a token the same bits among any others, and on any count of threads."""

from itertools import accumulate

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from atom_core.kernels.arguments import LowRank
from atom_core.kernels.encodings import Encoding
from atom_core.runtime.cache import FP8
from atom_core.runtime.step import PagedBatch
from tests.support.kernels.matmuls import matmul, repacked
from tests.support.kernels.tensors import (
    QUANTIZED,
    REFERENCE,
    assert_matches,
    random_matrix,
    strided,
    with_more_terms,
    with_rounding,
)
from tests.support.strategies import dtypes, seeds


def on_threads(kernels, threads):
    other = with_rounding(kernels)
    other.threads = threads
    return other


@given(
    columns=st.integers(1, 100).map(lambda count: 32 * count) | st.integers(1, 1200),
    rows=st.integers(1, 100),
    stored=dtypes | st.sampled_from(QUANTIZED),
    dtype=dtypes,
    out_dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    rounds=st.booleans(),
    seed=seeds,
)
@example(2080, 50, torch.bfloat16, torch.bfloat16, torch.float32, False, 0)
@example(2080, 50, torch.bfloat16, torch.float16, torch.float32, False, 0)
@example(1102, 50, torch.bfloat16, torch.bfloat16, torch.float32, False, 0)
@example(1280, 50, Encoding.FP8, torch.bfloat16, torch.float32, False, 0)
@example(1280, 70, Encoding.UINT4, torch.bfloat16, torch.bfloat16, True, 1)
def test_a_matmul(every_cpu, columns, rows, stored, dtype, out_dtype, rounds, seed):
    """The counts reach every microkernel, and each of its tiles."""
    torch.manual_seed(seed)
    kernels = with_rounding(every_cpu) if rounds else every_cpu
    matrix = random_matrix(rows, columns, stored, bias=True, block_widths=(16, 32, 96, 128))
    if isinstance(stored, Encoding) and seed % 2:
        matrix = with_more_terms(matrix)
    if kernels.layout.packed_size(matrix):
        matrix = repacked(kernels, matrix).without_rows()
    counts = [*range(1, 10), 13, 26, 40]
    x = strided(sum(counts), columns, dtype=dtype)
    together = matmul(kernels, x, [matrix], out_dtype)
    assert together.isfinite().all()
    assert torch.cat([matmul(kernels, part, [matrix], out_dtype) for part in x.split(counts)]).equal(together)


class Requests:
    """Some that have their first pages in common, with all their queries, keys and values."""

    def __init__(self, lengths, shared_pages, page_size, heads, width, dtype):
        self.page_size = page_size
        self.lengths = [shared_pages * page_size + length for length in lengths]
        own_pages = -(-max(lengths) // page_size)
        num_pages = shared_pages + len(lengths) * own_pages
        pages = torch.randperm(num_pages)
        own = pages[shared_pages:].view(len(lengths), own_pages)
        self.table = torch.cat([pages[:shared_pages].expand(len(lengths), -1), own], dim=1)
        self.caches = [torch.randn(num_pages, page_size, 2, width).to(dtype) for _ in range(2)]
        self.queries = torch.randn(len(lengths), max(self.lengths), heads, width).bfloat16()

    def attend(self, kernels, spans, window, out_dtype=torch.bfloat16):
        """`spans` has each request's range of positions in the step."""
        queries = torch.cat([self.queries[index, span.start : span.stop] for index, span in spans.items()])
        plan = kernels.attention_plan(queries.shape[1], 2, self.page_size, window)
        query_starts = torch.tensor([0, *accumulate(map(len, spans.values()))])
        context_lens = torch.tensor([span.stop for span in spans.values()])
        plan.update(PagedBatch(query_starts, context_lens, self.table[list(spans)], torch.full((len(queries),), -1)))
        out = torch.empty(queries.shape, dtype=out_dtype)
        kernels.attention(out, queries, *self.caches, plan, queries.shape[2] ** -0.5)
        return out


@given(
    lengths=st.lists(st.integers(12, 150), min_size=1, max_size=5),
    shared_tokens=st.sampled_from([0, 130, 700]),
    page_size=st.sampled_from([1, 16, 64]),
    group=st.sampled_from([1, 2, 4, 7]),
    width=st.sampled_from([64, 128, 21, 96]),
    window=st.none() | st.integers(1, 400),
    cache_dtype=st.sampled_from([torch.bfloat16, FP8]),
    threads=st.sampled_from([2, 16, 67]),
    seed=seeds,
)
def test_attention_that_may_round(
    cpu, lengths, shared_tokens, page_size, group, width, window, cache_dtype, threads, seed
):
    torch.manual_seed(seed)
    kernels = with_rounding(cpu)
    requests = Requests(lengths, shared_tokens // page_size, page_size, 2 * group, width, cache_dtype)
    last = [range(length - 12, length) for length in requests.lengths]
    alone = [requests.attend(on_threads(kernels, 1), {index: span}, window) for index, span in enumerate(last)]

    counts = torch.randint(1, 6, (len(last),)).tolist()
    spans = {index: span[3 : 3 + count] for index, (span, count) in enumerate(zip(last, counts, strict=True))}
    together = requests.attend(on_threads(kernels, threads), spans, window)
    assert together.equal(torch.cat([own[3 : 3 + count] for own, count in zip(alone, counts, strict=True)]))

    # Each probability is off by up to 2^-8 of itself, as is their sum, and the result is rounded once more.
    expected = requests.attend(REFERENCE, spans, window, torch.float32)
    requests.caches[1] = requests.caches[1].float().abs().to(cache_dtype)
    magnitudes = requests.attend(REFERENCE, spans, window, torch.float32)
    assert ((together - expected).abs() <= 3 * 2**-8 * magnitudes).all()


@given(
    lengths=st.lists(st.integers(12, 300), min_size=1, max_size=4),
    page_size=st.sampled_from([1, 16]),
    window=st.none() | st.integers(1, 100),
    chunked=st.booleans(),
    threads=st.sampled_from([2, 67]),
    seed=seeds,
)
def test_a_narrowed_plan(cpu, lengths, page_size, window, chunked, threads, seed):
    torch.manual_seed(seed)
    kernels = on_threads(cpu, threads)
    requests = Requests(lengths, 0, page_size, heads=4, width=32, dtype=torch.bfloat16)
    queries = torch.cat([own[length - 12 : length] for own, length in zip(requests.queries, lengths, strict=True)])
    new_plan = kernels.chunked_plan if chunked and window else kernels.attention_plan
    whole, narrowed = (new_plan(4, 2, page_size, window) for _ in range(2))
    query_starts = 12 * torch.arange(len(lengths) + 1)
    whole.update(PagedBatch(query_starts, torch.tensor(lengths), requests.table, torch.full((len(queries),), -1)))
    wanted = (torch.rand(len(queries)) < 0.5).nonzero()[:, 0]
    kernels.narrow_plan(narrowed, whole, wanted)

    def attend(queries, plan):
        out = torch.empty_like(queries)
        kernels.attention(out, queries, *requests.caches, plan, 0.2)
        return out

    assert attend(queries[wanted], narrowed).equal(attend(queries, whole)[wanted])


def test_a_plan_is_narrowed_only_to_its_own_tokens_and_into_one_like_it(cpu):
    whole, narrowed = (cpu.attention_plan(4, 2, 16, None) for _ in range(2))
    with_padding = torch.tensor([0, 1, -1])
    whole.update(PagedBatch(torch.tensor([0, 2]), torch.tensor([2]), torch.tensor([[0]]), with_padding))
    for token in (-1, 2):
        with pytest.raises(ValueError, match="is not one of the plan's 2"):
            cpu.narrow_plan(narrowed, whole, torch.tensor([token]))
    with pytest.raises(ValueError, match="in place"):
        cpu.narrow_plan(whole, whole, torch.tensor([0]))
    with pytest.raises(ValueError, match="the same pages and window"):
        cpu.narrow_plan(cpu.attention_plan(4, 2, 8, None), whole, torch.tensor([0]))


def test_requests_read_their_common_keys_once(cpu):
    torch.manual_seed(0)
    requests = Requests([20] * 8, shared_pages=32, page_size=16, heads=4, width=64, dtype=torch.bfloat16)
    with cpu.profiling() as phases:
        requests.attend(cpu, dict.fromkeys(range(8), range(531, 532)), window=None)
    bytes_per_key = 2 * 2 * 64 * 2
    assert sum(phase.bytes for phase in phases) == (512 + 8 * 20) * bytes_per_key


@given(lengths=st.lists(st.integers(1, 150), min_size=2, max_size=4), width=st.sampled_from([32, 64]), seed=seeds)
def test_attention_within_packed_sequences(cpu, lengths, width, seed):
    torch.manual_seed(seed)
    kernels = with_rounding(cpu)

    def attend(qkv, lengths):
        out = torch.empty_like(qkv[0])
        kernels.packed_attention(out, *qkv, torch.tensor(lengths).cumsum(0), 0.2)
        return out

    qkv = torch.randn(3, sum(lengths), 2, width).bfloat16()
    assert attend(qkv, lengths).equal(torch.cat([attend(own, [own.shape[1]]) for own in qkv.split(lengths, dim=1)]))


@given(
    tokens=st.integers(1, 6),
    lines=st.integers(1, 20),
    block_columns=st.sampled_from([64, 128, 4096]),
    block_rows=st.sampled_from([1, 128]),
    dtype=dtypes,
    seed=seeds,
)
def test_fp8_rows_in_whole_lines(cpu, tokens, lines, block_columns, block_rows, dtype, seed):
    torch.manual_seed(seed)
    matrix = random_matrix(37, 64 * lines, Encoding.FP8)
    scales = (torch.rand(-(-37 // block_rows), -(-64 * lines // block_columns)) / 1000).to(dtype)
    matrix = matrix._replace(scales=scales, block_rows=block_rows, block_columns=block_columns, first_row=0)
    x = strided(30, 64 * lines, dtype=dtype)
    few = matmul(cpu, x[:tokens], [matrix], torch.float32)
    assert few.equal(matmul(cpu, x, [matrix], torch.float32)[:tokens])
    torch.testing.assert_close(few, matmul(REFERENCE, x[:tokens], [matrix], torch.float32), atol=2e-5, rtol=1e-5)


@given(
    spans=st.integers(1, 20),
    rows=st.integers(1, 140),
    block_columns=st.sampled_from([128, 256, 2048, 5000]),
    block_rows=st.sampled_from([1, 128]),
    scale_dtype=dtypes | st.just(torch.uint8),
    seed=seeds,
)
def test_fp8_with_bfloat16_activations(every_cpu, spans, rows, block_columns, block_rows, scale_dtype, seed):
    """Where a build multiplies in pairs, it does so for these shapes."""
    torch.manual_seed(seed)
    columns = 128 * spans
    scales = (torch.rand(-(-(rows + 100) // block_rows), -(-columns // block_columns)) + 0.1) * columns**-0.5 / 100
    scales = (scales.log2() + 127 if scale_dtype == torch.uint8 else scales).to(scale_dtype)
    matrix = random_matrix(rows + 100, columns, Encoding.FP8)
    matrix = matrix._replace(scales=scales, block_rows=block_rows, block_columns=block_columns, first_row=0)
    matrices = [matrix.rows(100, 100 + rows)]
    counts = [*range(1, 8), 12, 13, 26]
    x = strided(sum(counts), columns, dtype=torch.bfloat16)
    together = matmul(every_cpu, x, matrices, torch.float32)
    assert_matches(together, matmul(REFERENCE, x, matrices, torch.float32))
    assert torch.cat([matmul(every_cpu, part, matrices, torch.float32) for part in x.split(counts)]).equal(together)


@given(
    rank=st.sampled_from([3, 16, 40]),
    inputs=st.sampled_from([70, 1280]),
    outputs=st.sampled_from([33, 1600]),
    dtype=dtypes,
    threads=st.sampled_from([1, 16]),
    seed=seeds,
)
def test_low_rank_updates(cpu, rank, inputs, outputs, dtype, threads, seed):
    torch.manual_seed(seed)
    down = strided(rank, inputs, dtype=dtype, scale=inputs**-0.5)
    update = LowRank(down, strided(rank, outputs, dtype=dtype), 0.3, 0, 0)

    def updated(kernels, x):
        out = torch.ones(len(x), outputs)
        kernels.add_low_rank(out, x, torch.zeros(len(x), dtype=torch.int32), [update])
        return out

    counts = [1, 2, 7, 30]
    x = strided(sum(counts), inputs, dtype=dtype)
    together = updated(cpu, x)
    assert_matches(together, updated(REFERENCE, x))
    assert torch.cat([updated(on_threads(cpu, threads), part) for part in x.split(counts)]).equal(together)
