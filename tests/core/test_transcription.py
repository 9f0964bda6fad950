"""Whisper, as a tiny checkpoint, against transformers."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding import loop as loop_module
from atom_core.decoding.batches import CacheGroup, Chunk
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source
from atom_core.parallel.groups import Groups
from atom_core.runtime.audio import TranscriptRules
from atom_core.runtime.sampling import TOP, Sampling
from atom_core.standalone.pages import PagePool
from benchmarks.ranks import Layout, on_ranks
from tests.support.core.logits import LARGEST_MEDIAN_ERROR, assert_logits, median_error
from tests.support.models import checkpoints, speech
from tests.support.models.speech import END, FIRST_TIMESTAMP, HEADER, NO_TIMESTAMPS, START, VOCABULARY, features

TOKENS = np.random.default_rng(0).integers(END, size=90).tolist()
PAGES = [7, 3, 11, 0, 5, 9, 1, 2, 10, 4, 8, 6]
PLAIN = [*HEADER, NO_TIMESTAMPS]
TIMED = [*HEADER, FIRST_TIMESTAMP]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return speech.save_tiny(tmp_path_factory.mktemp("whisper"))


def in_chunks(model, size, audio):
    pool = PagePool(model, pages=12, page_size=8)
    pool.listen(audio, PAGES)
    chunks = (Chunk(TOKENS[start : start + size], start, PAGES) for start in range(0, len(TOKENS), size))
    return torch.cat([model.logits(*pool.run([chunk])) for chunk in chunks])


class Host:
    """It scatters each recording over small pages of a cache that is full of NaN."""

    def __init__(self, model, may_draft=False):
        self.model = model
        groups = []
        for kind in ("cross", "kv"):
            specs = {name: spec for name, spec in model.cache_specs.items() if spec.kind == kind}
            for name, spec in specs.items():
                shapes = [(120, 16, spec.num_kv_heads, width) for width in spec.widths]
                model.bind_cache(name, *(torch.full(shape, math.nan, dtype=spec.dtype) for shape in shapes))
            groups.append(CacheGroup(model.new_plans(list(specs), 16), 16))
        self.loop = DecodeLoop(model, groups, may_draft=may_draft)
        self._free = np.random.default_rng(0).permutation(120).reshape(-1, 10).tolist()

    def request(self, prompt, audio, max_tokens=30, **fields):
        pages = [self._free.pop(), self._free.pop()]
        fields = {"sampling": Sampling(), "asked": np.full(5, TOP)} | fields
        return Request(prompt, len(prompt), len(prompt) + max_tokens, pages, audio=audio, **fields)

    def finish(self, *requests, may_burst=True):
        """The logprobs of each one's new tokens."""
        logprobs = {request: [] for request in requests}
        while running := [one for one in requests if one.length < one.max_length]:
            work = [Work(one, one.length - one.num_computed) for one in running]
            for request, outcome in zip(running, self.loop.step(work, may_burst), strict=True):
                assert outcome.fault is None
                logprobs[request] += [row.values for row in outcome.logprobs]
        return list(map(torch.cat, logprobs.values()))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logits_whole_in_chunks_and_token_by_token(folder, kernels, monkeypatch):
    monkeypatch.setenv("ATOM_KERNELS", kernels)
    runner = Runner(folder, torch.float32)
    expected = speech.logits(folder, TOKENS, features(0))
    assert (speech.logits(folder, TOKENS, features(1)) - expected).abs().max() > 0.1, "the recording must matter"
    assert_logits(runner.logits(TOKENS, features(0)), expected)
    for size in (7, 1):
        assert_logits(in_chunks(runner.model, size, features(0)), expected)


def test_logits_after_a_prefix_hit(folder):
    model = Runner(folder, torch.float32).model
    pool = PagePool(model, pages=24, page_size=8)
    pool.listen(features(0), PAGES)
    pool.run([Chunk(TOKENS, 0, PAGES)])
    other = TOKENS[:40] + TOKENS[::-1][:30]
    (hidden,) = pool.run([Chunk(other[40:], 40, [*PAGES[:5], *range(12, 16)])])
    assert_logits(model.logits(hidden), speech.logits(folder, other, features(0))[40:])


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", ""), ("bfloat16", ""), ("bfloat16", "int8")])
def test_equal_bits_in_any_batch_chunks_threads_and_drafts(folder, dtype, quantize, monkeypatch):
    monkeypatch.setattr(loop_module, "BURST_SECONDS", math.inf)
    monkeypatch.setenv("ATOM_QUANTIZE", quantize)
    monkeypatch.setenv("ATOM_THREADS", "1")
    model = Runner(folder, getattr(torch, dtype)).model
    host = Host(model)
    prompts = [PLAIN, TIMED, [*TOKENS[:40], *PLAIN]]
    alone = [host.finish(host.request(one, features(seed)), may_burst=False)[0] for seed, one in enumerate(prompts)]

    monkeypatch.setenv("ATOM_THREADS", "3")
    runner = Runner(folder, getattr(torch, dtype))
    host = Host(runner.model, may_draft=True)
    verified = []
    count_new = loop_module._count_new
    monkeypatch.setattr(loop_module, "_count_new", lambda *both: verified.append(count_new(*both)) or verified[-1])
    requests = [host.request(one, features(seed)) for seed, one in enumerate(prompts)]
    host.loop.step([Work(requests[2], 13)])
    assert all(map(torch.equal, host.finish(*requests), alone))
    assert max(verified) > 1, "some drafts must be accepted"
    assert torch.equal(runner.logits(TOKENS, features(0)), in_chunks(runner.model, 1, features(0)))


def test_logprobs_with_drafts_that_are_right_and_wrong(folder):
    host = Host(Runner(folder, torch.float32).model)
    plain = host.request(TOKENS[:9], features(0), max_tokens=8)
    host.finish(plain)
    tokens = plain.token_ids[: plain.length].tolist()
    request = host.request(TOKENS[:9], features(0))
    host.loop.step([Work(request, 9)])
    drafts = [*tokens[10:13], (tokens[13] + 1) % END, 0]
    (outcome,) = host.loop.step([Work(request, 1 + len(drafts), drafts)])
    assert outcome.tokens == tokens[10:14]
    expected = speech.logits(folder, tokens, features(0))[9:13].log_softmax(-1).topk(5).values
    assert_logits(torch.cat([row.values[:, 1:] for row in outcome.logprobs]), expected)


def test_a_recording_is_encoded_once_and_decodes_are_replayed(folder, monkeypatch, caplog):
    model = Runner(folder, torch.float32).model
    calls = []

    def count(module, method):
        original = getattr(module, method)
        monkeypatch.setattr(module, method, lambda *arguments: calls.append(method) or original(*arguments))

    count(model.audio_encoder, "encode")
    count(model.model.layers["0"].encoder_attn, "fill_cache")
    count(model, "compute")
    host = Host(model)
    host.finish(host.request([START], features(0), max_tokens=1))  # as a host detects the language
    host.finish(host.request(PLAIN, features(0), max_tokens=30))
    assert [calls.count(method) for method in ("encode", "fill_cache", "compute")] == [1, 2, 4]
    assert not caplog.records


@pytest.mark.parametrize(("bits", "fp8_cache"), [("int8", False), ("int4", False), ("", True)])
def test_quantized(folder, bits, fp8_cache, monkeypatch):
    monkeypatch.setenv("ATOM_QUANTIZE", bits)
    model = Backbone(fp8_cache=fp8_cache).build(Config.read(folder), torch.bfloat16)
    Source(str(folder)).load(model)
    error = median_error(in_chunks(model, 90, features(0)), speech.logits(folder, TOKENS, features(0)))
    assert error < LARGEST_MEDIAN_ERROR * (1 if bits == "int8" else 5)
    assert (model.audio_encoder.stack.layers["0"].fc1.matrix.scales is None) == (not bits)


@pytest.mark.slow
def test_tensor_parallel(folder):
    def work():
        model = Backbone(groups=Layout(tp=2).groups()).build(Config.read(folder), torch.float32)
        plan_load(model, folder).bind(torch.device("cpu"))
        return in_chunks(model, 30, features(0))

    for logits in on_ranks(2, work):
        assert_logits(logits, speech.logits(folder, TOKENS, features(0)))


def test_greedy_tokens_follow_the_checkpoints_rules(folder):
    settings = speech.reference(folder).generation_config
    expected = []
    for seed in range(3):
        tokens = list(PLAIN)
        while len(tokens) < len(PLAIN) + 12 and tokens[-1] != END:
            scores = speech.logits(folder, tokens, features(seed))[-1].clone()
            scores[settings.suppress_tokens + settings.begin_suppress_tokens * (tokens == PLAIN)] = -math.inf
            tokens.append(int(scores.argmax()))
        expected.append(tokens[len(PLAIN) :])
    assert Runner(folder).generate([PLAIN] * 3, 12, list(map(features, range(3)))) == expected


RULES = TranscriptRules(END, START, NO_TIMESTAMPS, suppressed=[5, *HEADER], suppressed_at_first=[END])


@given(st.integers(0, 1000), st.floats(-6, 2))
def test_timestamps_follow_transformers_rules(seed, lead_of_timestamps):
    settings = SimpleNamespace(no_timestamps_token_id=NO_TIMESTAMPS, eos_token_id=END, bos_token_id=END)
    theirs = logits_process.WhisperTimeStampLogitsProcessor(settings, begin_index=len(HEADER))
    tokens = list(TIMED)
    for scores in np.random.default_rng(seed).normal(size=(20, VOCABULARY)).astype(np.float32):
        scores[FIRST_TIMESTAMP:] += lead_of_timestamps
        scores[END] = -5
        suppressed = torch.tensor(scores).index_fill(0, torch.tensor(RULES.suppressed), -math.inf)
        expected = theirs(torch.tensor([tokens]), suppressed[None])[0]
        RULES.apply(scores, np.array([FIRST_TIMESTAMP + 9, *tokens], np.int32))
        assert torch.equal(torch.from_numpy(scores), expected)
        tokens.append(int(scores.argmax()))


def test_a_segment_is_closed_before_the_text_ends():
    def choice(*transcript):
        scores = np.zeros(VOCABULARY, np.float32)
        scores[END] = 20
        RULES.apply(scores, np.array([*TIMED, *transcript], np.int32))
        return scores.argmax()

    assert choice(7) > FIRST_TIMESTAMP
    assert choice(7, FIRST_TIMESTAMP + 3) == choice() == END


def test_rules_leave_a_header_and_a_forced_token_alone():
    scores = np.zeros(VOCABULARY, np.float32)
    RULES.apply(scores, np.array(HEADER[:2], np.int32))
    assert not scores.any()
    scores[np.arange(VOCABULARY) != 5] = -np.inf
    RULES.apply(scores, np.array(PLAIN, np.int32))
    assert scores[5] == 0


def test_bad_audio_and_lengths_are_refused(folder, tiny):
    runner = Runner(folder)
    with pytest.raises(UnsupportedError, match="needs a recording"):
        runner.logits(PLAIN)
    with pytest.raises(ValueError, match="12 bins by 300 frames"):
        runner.logits(PLAIN, features(0)[:, 1:])
    with pytest.raises(ValueError, match="not finite"):
        runner.logits(PLAIN, features(0) / 0)
    with pytest.raises(ValueError, match="serves 200 tokens"):
        runner.generate([PLAIN], 197, [features(0)])
    with pytest.raises(ValueError, match="takes no audio"):
        Runner(tiny("llama")).logits([1], features(0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculation": "host"}, "no drafter"),
        ({"pools": True}, "does not pool"),
        ({"groups": Groups.planned(dp=2)}, "under DP"),
    ],
)
def test_unsupported_options_are_refused(folder, options, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Backbone(device=None, **options).build(Config.read(folder), torch.float32)


def test_a_gpu_and_a_checkpoint_without_rules_are_refused(folder, tmp_path):
    model = Backbone(device=None).build(Config.read(folder), torch.float32)
    with pytest.raises(UnsupportedError, match="only on a CPU"):
        Source(str(folder)).check(model, on_gpu=True)
    copy = checkpoints.copy(folder, tmp_path)
    (copy / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match="no_timestamps_token_id"):
        Source(str(copy)).check(model)


def test_a_decoders_matrices_are_narrowed_only_where_float16_holds_them(folder, tmp_path):
    def round_all_but_keys(tensors):
        tensors.update({name: one.half().float() for name, one in tensors.items() if "k_proj" not in name})

    rounded = checkpoints.copy(folder, tmp_path)
    checkpoints.edit_tensors(rounded, round_all_but_keys)
    model = Runner(rounded, torch.float32).model
    attention = model.model.layers["0"].self_attn
    dtypes = [linear.matrix.weight.dtype for linear in (attention.q_proj, attention.k_proj, model.lm_head)]
    assert dtypes == [torch.float16, torch.float32, torch.float16]
    audio = features(0)
    for size in (1, len(TOKENS)):
        assert_logits(in_chunks(model, size, audio), speech.logits(rounded, TOKENS, audio))
