"""Cases for any back end: an op runs on finite inputs, and again with one NaN or infinity among them.

Tokens that see it must come out non-finite, and all others keep their very bits. Unused cache slots always hold NaN.
"""

import math
import random

import torch

from atom_core.kernels.arguments import Cached, DeltaGates, HyperConnectionWeights, LatentShape
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, Routing
from tests.support.kernels import batches
from tests.support.kernels.tensors import QUANTIZED_ON_GPUS, random_matrix, strided

NON_FINITE = (math.nan, math.inf, -math.inf)


class Trial(random.Random):
    """The seeded choices of one run of a case. No request has more than `most_tokens` new tokens."""

    def __init__(self, seed, most_tokens):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.most_tokens = most_tokens
        self.dtype = self.choice(FLOAT_DTYPES)
        self.poison = NON_FINITE[seed % len(NON_FINITE)]

    def requests(self):
        """(new tokens, cached tokens) of each: a few draft tokens or a prompt, beside a request in decode."""
        new = self.choice([self.randint(2, 6), self.randint(7, self.most_tokens), self.most_tokens])
        cached = self.choice([0, self.randint(1, 3 * self.most_tokens)])
        return self.sample([(new, cached), (1, self.randint(8, 60))], 2)

    def floats(self, *shape):
        return strided(*shape, dtype=self.dtype)

    def assert_contained(self, run, target, sees, poison=None):
        """`run` returns [tokens, ...]. One element of `target`, a view of its inputs, is poisoned and restored."""
        clean = run().flatten(1).clone()
        element = tuple(self.randrange(size) for size in target.shape)
        original = target[element].clone()
        target[element] = self.poison if poison is None else poison
        poisoned = run().flatten(1)
        target[element] = original
        assert clean.isfinite().all()
        assert (~poisoned.isfinite().all(1)).tolist() == sees.tolist()
        assert torch.equal(poisoned[~sees], clean[~sees])


class PagedRows:
    """A planned step of `requests`, whose caches have a row for each run of `ratio` tokens."""

    def __init__(self, trial, requests, plan, page_size, window=None, ratio=1):
        self.trial = trial
        self.requests = requests
        self.plan = plan
        self.rows_per_page = page_size // ratio
        self.window = window
        self.ratio = ratio
        self.batch, self.pages, earlier = batches.ragged_batch(requests, page_size, window)
        plan.update(self.batch)
        slots = torch.cat([earlier, self.batch.slots])
        self.filled = slots[(slots + 1) % ratio == 0] // ratio
        self.tokens = len(self.batch.slots)
        self.owners = torch.repeat_interleave(torch.tensor([new for new, _ in requests]))
        self.positions = torch.cat([torch.arange(cached, cached + new) for new, cached in requests])

    def cache(self, heads, width):
        return batches.sparse_cache(self.pages, self.rows_per_page, heads, width, self.trial.dtype, self.filled)

    def pick(self, cache):
        """A row of the longer request: its view in `cache`, its number, and which tokens have it in their window."""
        request = self.requests.index(max(self.requests))
        new, cached = self.requests[request]
        oldest = max(0, cached - self.window + 1) if self.window else 0
        # Mostly a new token, which the ones before it must not see.
        row = self.trial.randrange(self.trial.choice([oldest, cached, cached]), cached + new) // self.ratio
        ages = self.positions + 1 - (row + 1) * self.ratio
        sees = (self.owners == request) & (ages >= 0) & (ages < (self.window or math.inf))
        page = self.batch.page_table[request, row // self.rows_per_page]
        return cache[page, row % self.rows_per_page], row, sees


def attention(kernels, trial):
    kv_heads = trial.randint(1, 2)
    heads = kv_heads * trial.choice([1, 1, 2, 3, 7])
    width = trial.choice([16, 32, trial.randint(1, 40)])
    window = trial.choice([None, trial.randint(1, trial.most_tokens)])
    step = PagedRows(trial, trial.requests(), kernels.attention_plan(heads, kv_heads, 16, window), 16, window)
    keys = step.cache(kv_heads, width)
    values = step.cache(kv_heads, width)
    queries = trial.floats(step.tokens, heads, width)
    sinks = trial.choice([None, strided(heads)])
    soft_cap = trial.choice([0.0, 0.0, 3.0])

    def run():
        out = torch.empty_like(queries)
        kernels.attention(out, queries, keys, values, step.plan, width**-0.5, sinks, soft_cap)
        return out

    for cache in (keys, values):
        target, _, sees = step.pick(cache)
        trial.assert_contained(run, target, sees)
    if sinks is not None:
        trial.assert_contained(run, sinks, step.positions >= 0, math.nan)


def _latent_step(kernels, trial, selects):
    """The step, its cache, and a function that attends. A prompt expands a wide latent, and absorbs a narrow one."""
    shape = LatentShape(
        num_heads=trial.choice([1, 3]),
        kv_lora_rank=trial.choice([8, 96]),
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
    )
    step = PagedRows(trial, trial.requests(), kernels.latent_plan(shape, 16, selects), 16)
    cache = step.cache(1, shape.kv_lora_rank + shape.qk_rope_head_dim)
    queries = trial.floats(step.tokens, shape.num_heads, shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    up = random_matrix(shape.num_heads * (shape.qk_nope_head_dim + shape.v_head_dim), shape.kv_lora_rank, trial.dtype)

    def attend(selected=None):
        out = trial.floats(step.tokens, shape.num_heads, shape.v_head_dim)
        kernels.latent_attention(out, queries, cache, up, step.plan, 0.2, selected)
        return out

    return step, cache, attend


def latent_attention(kernels, trial):
    step, cache, attend = _latent_step(kernels, trial, selects=0)
    target, _, sees = step.pick(cache)
    trial.assert_contained(attend, target, sees)


def _assert_selection_contained(kernels, trial, step, cache, attend, most):
    """A row reaches the tokens that select it. An index key reaches those that have to rank it."""
    heads = trial.randint(1, 3)
    keys = step.cache(1, 12)
    queries = trial.floats(step.tokens, heads, 12)
    weights = strided(step.tokens, heads)

    def select():
        selected = torch.empty(step.tokens, most, dtype=torch.int32)
        kernels.indexer_topk(selected, queries, weights, Cached(keys, step.plan))
        return selected

    selected = select()
    target, row, sees = step.pick(cache)
    trial.assert_contained(lambda: attend(selected), target, sees & (selected == row).any(1))
    target, _, sees = step.pick(keys)
    trial.assert_contained(lambda: attend(select()), target, sees & ((step.positions + 1) // step.ratio > most))


def sparse_latent_attention(kernels, trial):
    most = trial.randint(1, 9)
    _assert_selection_contained(kernels, trial, *_latent_step(kernels, trial, most), most)


def shared_key_attention(kernels, trial):
    requests = trial.requests()
    window = trial.randint(1, 9)
    heads = trial.choice([1, 3, 20])
    near = PagedRows(trial, requests, kernels.attention_plan(1, 1, 16, window), 16, window)
    far = PagedRows(trial, requests, kernels.attention_plan(1, 1, 16, None), 16, ratio=2)
    recent = Cached(near.cache(1, 20), near.plan)
    older = Cached(far.cache(1, 20), far.plan)
    queries = trial.floats(near.tokens, heads, 20)

    def attend(selected=None):
        out = torch.empty_like(queries)
        kernels.shared_key_attention(out, queries, recent, window, older, selected, 0.2, None)
        return out

    for step, cached in ((near, recent), (far, older)):
        target, _, sees = step.pick(cached.rows)
        trial.assert_contained(attend, target, sees)
    _assert_selection_contained(kernels, trial, far, older.rows, attend, most=3)


def compress_tokens(kernels, trial):
    ratio = trial.randint(1, 4)
    runs = trial.randint(1, 2)
    width = trial.randint(1, 20)
    step = PagedRows(trial, trial.requests(), kernels.attention_plan(1, 1, 16, runs * ratio), 16, runs * ratio)
    values = step.cache(1, runs * width)
    gates = step.cache(1, runs * width)
    bias = strided(ratio, runs * width)

    def run():
        out = trial.floats(step.tokens, width)
        kernels.compress_tokens(out, Cached(values, step.plan), gates, bias)
        return out

    for cache in (values, gates):
        target, row, sees = step.pick(cache)
        runs_later = trial.randrange(runs)
        channels = target.chunk(runs, -1)[-1 - runs_later]
        trial.assert_contained(run, channels, sees & (step.positions + 1 == (row // ratio + 1 + runs_later) * ratio))


def delta_net(kernels, trial):
    """Two requests that start in slots full of NaN."""
    first = trial.randint(2, trial.most_tokens)
    tokens = first + 3
    runs = torch.tensor([[0, first, -1, 0], [first, 3, -1, 1]])
    token = trial.randrange(first)
    ages = torch.arange(tokens) - token
    later = (ages >= 0) & (torch.arange(tokens) < first)
    x, queries, keys = trial.floats(3, tokens, 1, 12)
    taps = trial.floats(3, 1, 12)
    values = trial.floats(tokens, 1, 1, 20)
    gates = DeltaGates(*trial.floats(2, tokens, 1, 1), strided(1) - 2, strided(1))

    def convolve():
        out = x.clone()
        kernels.causal_conv(out, taps, torch.full((2, 2, 1, 12), math.nan), runs)
        return out

    def recur():
        out = trial.floats(tokens, 1, 20)
        kernels.delta_rule(out, queries, keys, values, gates, torch.full((2, 1, 12, 20), math.nan), runs)
        return out

    trial.assert_contained(convolve, x[token], later & (ages < len(taps)))
    trial.assert_contained(recur, queries[token], ages == 0)
    trial.assert_contained(recur, trial.choice([keys, values])[token], later)
    trial.assert_contained(recur, trial.choice([gates.betas, gates.time_steps])[token], later, math.nan)


def _one_token(trial):
    """A number of tokens, one of them, and its mask."""
    tokens = trial.choice([2, 3, trial.randint(4, trial.most_tokens)])
    token = trial.randrange(tokens)
    return tokens, token, torch.arange(tokens) == token


def matmuls(kernels, trial):
    tokens, token, alone = _one_token(trial)
    columns = trial.choice([128, trial.randint(1, 100)])
    matrix = random_matrix(trial.randint(1, 60), columns, trial.choice([*FLOAT_DTYPES, *QUANTIZED_ON_GPUS]))
    x = trial.floats(tokens, columns)

    def run():
        out = trial.floats(tokens, len(matrix.weight))
        kernels.linear(out, x, [matrix])
        return out

    trial.assert_contained(run, x[token], alone)


def stored_nans(kernels, trial):
    """FP8's two NaN codes, and a NaN scale, be it a float or a power of two."""
    tokens, _, _ = _one_token(trial)
    everyone = torch.ones(tokens, dtype=torch.bool)
    x = trial.floats(tokens, 128)
    codes = torch.randint(0x7F, (5, 128), dtype=torch.uint8)

    def matmul(encoding, scales):
        out = strided(tokens, 5)
        kernels.linear(out, x, [Matrix(codes, None, scales, None, encoding, columns=128, block_columns=32)])
        return out

    floats = torch.full((5, 4), 0.01, dtype=trial.dtype)
    powers = torch.full((5, 4), 120, dtype=torch.uint8)
    encoding = trial.choice(QUANTIZED_ON_GPUS)
    trial.assert_contained(lambda: matmul(Encoding.FP8, floats), codes, everyone, trial.choice([0x7F, 0xFF]))
    trial.assert_contained(lambda: matmul(encoding, floats), floats, everyone)
    trial.assert_contained(lambda: matmul(Encoding.FP4, powers), powers, everyone, 0xFF)


def experts(kernels, trial):
    """The experts get fixed ids, since the order of a token's sums depends on how many others share its expert."""
    tokens, token, alone = _one_token(trial)
    scoring = trial.choice(["softmax", "sigmoid", "sqrtsoftplus"])
    groups = trial.choice([1, 3])
    routing = Routing(scoring, trial.random() < 0.5, num_groups=groups, best_per_group=2, preset=trial.random() < 0.2)
    activation = trial.choice([Activation(), Activation(1.702, 0.8, 1.0)])
    expert = Expert(*(random_matrix(*shape, trial.dtype) for shape in ((9, 20), (9, 20), (20, 9))))
    table = kernels.expert_table([expert, expert], torch.arange(6) % 2)
    x = trial.floats(tokens, 20)
    logits = strided(tokens, 6)
    bias = strided(6)
    fixed_ids = torch.tensor([[4, 1]] * tokens, dtype=torch.int32)

    def run():
        ids = fixed_ids.clone()
        weights = torch.empty(tokens, 2)
        kernels.route(ids, weights, logits, bias, routing)
        assert all(len({*chosen} & {*range(6)}) == 2 for chosen in ids.tolist())
        out = torch.empty_like(x)
        kernels.moe(out, x, fixed_ids, weights, table, activation)
        return out

    trial.assert_contained(run, logits[token], alone)
    trial.assert_contained(run, bias, torch.ones_like(alone))
    trial.assert_contained(run, x[token], alone, math.nan)
    trial.assert_contained(run, trial.choice(expert).weight, torch.ones_like(alone), math.nan)


def row_ops(kernels, trial):
    """Caps, sigmoids and norms. A cap or a sigmoid rightly makes a number of an infinity, so these get only NaN."""
    tokens, token, alone = _one_token(trial)
    width = trial.randint(2, 40)
    x, other = trial.floats(2, tokens, 2, width)
    weight = strided(width)
    logits = strided(tokens, 8)
    stream_weights = HyperConnectionWeights(strided(8), strided(3), 1e-3, 1e-3, sinkhorn_iters=2)

    def mix_streams(out):
        mixing = strided(tokens, 6)
        kernels.hc_pre(out[:, 0], mixing, x, logits, stream_weights)
        kernels.hc_post(out, out[:, 0].clone(), mixing)

    def check(op, target):
        def run():
            out = x.clone()
            op(out)
            return out

        trial.assert_contained(run, target[token], alone, math.nan)

    check(lambda out: kernels.gated_activation(out, x, other, Activation(limit=0.5)), x)
    check(lambda out: kernels.gated_activation(out, x, other, Activation(limit=0.5)), other)
    check(lambda out: kernels.sigmoid_gate(out, other), other)
    check(lambda out: kernels.rms_norm(out, other, weight, 1e-5), other)
    check(lambda out: kernels.layer_norm(out, other, weight, weight, 1e-5), other)
    check(mix_streams, logits)


def quantizing(kernels, trial):
    encoding, bits = trial.choice([(Encoding.NONLINEAR4, 4), (Encoding.OFFSET_INT4, 4), (Encoding.OFFSET_INT8, 8)])
    weight = trial.floats(4, 64)

    def run():
        scales = torch.empty(4, 2, dtype=torch.float16)
        # Given, since a guess would depend on all the rows.
        importance = torch.ones(64)
        kernels.quantize(torch.empty(4, 8 * bits, dtype=torch.uint8), scales, weight, encoding, importance)
        return scales

    trial.assert_contained(run, weight[2], torch.arange(4) == 2)


CASES = [
    attention,
    latent_attention,
    sparse_latent_attention,
    shared_key_attention,
    compress_tokens,
    delta_net,
    matmuls,
    stored_nans,
    experts,
    row_ops,
    quantizing,
]
