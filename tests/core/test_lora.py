"""Adapters that PEFT wrote, side by side in one batch, against the models that they were merged into."""

import contextlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from atom_core import CheckpointError, Runner
from atom_core.decoding.batches import Chunk
from atom_core.kernels.arguments import LowRank
from atom_core.models.base.lora import load_lora, plan_lora, spoiled_lora
from atom_core.runtime.lora import LoraRun
from atom_core.standalone.pages import PagePool
from atom_core.standalone.pooled import PooledRunner
from benchmarks.ranks import Layout, Rank, on_ranks
from tests.support.kernels.tensors import REFERENCE, assert_margins_intact, assert_matches, strided
from tests.support.models import adapters, checkpoints, gguf_files, pooling, quantization, reference
from tests.support.strategies import dtypes, json_values, seeds

TOKENS = checkpoints.prompt(13)
_STEPS = [(0, 9), (9, 10), (10, 11), (11, 12), (12, 13)]


@given(
    tokens=st.integers(1, 60),
    inputs=st.integers(1, 150),
    widths=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    dtype=dtypes,
    seed=seeds,
)
def test_low_rank_updates(cpu, tokens, inputs, widths, dtype, seed):
    torch.manual_seed(seed)
    updates = []
    for adapter in range(2):
        for part, width in enumerate(widths[adapter:], adapter):
            rank = int(torch.randint(1, 20, ()))
            down = strided(rank, inputs, dtype=dtype, scale=inputs**-0.5)
            updates.append(LowRank(down, strided(rank, width, dtype=dtype), 0.3, adapter, sum(widths[:part])))
    x = strided(tokens, inputs, dtype=dtype)
    token_loras = torch.randint(-1, 2, (tokens,))
    actual = strided(tokens, sum(widths), dtype=dtype)
    expected = actual.clone()
    cpu.add_low_rank(actual, x, token_loras, updates)
    REFERENCE.add_low_rank(expected, x, token_loras, updates)
    assert_matches(actual, expected)
    assert_margins_intact(actual)


@pytest.mark.parametrize(("firsts", "message"), [([3], "reaches past"), ([-1], "reaches past"), ([0, 2], "share")])
def test_bad_updates_write_nothing(cpu, firsts, message):
    out = torch.zeros(1, 6)
    updates = [LowRank(torch.ones(2, 8), torch.ones(2, 4), 1.0, 0, first) for first in firsts]
    with pytest.raises(ValueError, match=message):
        cpu.add_low_rank(out, torch.ones(1, 8), torch.tensor([0]), updates)
    assert not out.any()


@torch.inference_mode()
def logits_side_by_side(model, chosen):
    """A request for each adapter. They change places between steps, some of which are replayed."""
    pool = PagePool(model, len(chosen), 16)
    logits = [[] for _ in chosen]
    for start, end in _STEPS:
        order = list(range(len(chosen)))[:: (-1) ** start]
        hidden = pool.run([Chunk(TOKENS[start:end], start, [i], lora=chosen[i]) for i in order])
        for i, own in zip(order, hidden, strict=True):
            logits[i].append(model.logits(own))
    return [torch.cat(own) for own in logits]


def assert_like_merged(actual, merged_folders):
    for logits, folder in zip(actual, merged_folders, strict=True):
        torch.testing.assert_close(logits, reference.logits(folder, TOKENS), atol=1e-4, rtol=0)
    assert (actual[0] - actual[1]).abs().max() > 0.1


def check(served, base, root, kinds=adapters.KINDS, **options):
    saved = [adapters.save(base, root / kind, kind, **options) for kind in kinds]
    model = Runner(served, torch.float32).model
    loaded = [load_lora(model, one.adapter) for one in saved]
    for one in saved:
        shutil.rmtree(one.adapter)
    assert_like_merged(logits_side_by_side(model, [None, *loaded]), [base, *(one.merged for one in saved)])


@pytest.mark.parametrize("name", ["llama-tied-biased", "qwen3", "gemma3", "olmo2"])
def test_two_adapters_and_the_base(tiny, tmp_path, name):
    check(tiny(name), tiny(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("phi3", "all-linear"),
        ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("qwen3-next", ["q_proj", "o_proj"]),
    ],
)
def test_other_kinds_of_projection(tiny, tmp_path, name, targets):
    check(tiny(name), tiny(name), tmp_path, ["plain"], target_modules=targets)


def test_on_a_quantized_base(tmp_path):
    check(*quantization.save_pair("llama", "compressed int4", tmp_path), tmp_path)


@pytest.mark.usefixtures("own_cache")
def test_on_a_gguf_file_that_reorders_queries_and_keys(tmp_path):
    check(*gguf_files.save_pair("llama", ["Q8_0", "Q4_K"], tmp_path), tmp_path)


@torch.inference_mode()
def test_on_an_encoder(tmp_path):
    base = pooling.save("bert", tmp_path / "base")
    with torch.inference_mode(False):
        saved = adapters.save(base, tmp_path, "plain", target_modules=["query", "value", "dense"])
    runner = PooledRunner(base, torch.float32)
    step, _ = PagePool(runner.model, 2, 16).describe([Chunk(TOKENS, 0, [0]), Chunk(TOKENS, 0, [1])])
    hidden = runner.model(replace(step, loras=[LoraRun(load_lora(runner.model, saved.adapter), 13)]))
    expected = torch.cat([pooling.expected("bert", folder, [TOKENS]) for folder in (saved.merged, base)])
    pooling.assert_close(runner.embeddings(hidden, [13, 13]), expected)


@pytest.mark.parametrize("name", ["llama-tied-biased", "phi3"])
def test_tp(tiny, tmp_path, name):
    base = tiny(name)
    saved = adapters.save(base, tmp_path, "varied")

    def work():
        model = Rank(base, Layout(tp=2).groups(), torch.float32, 16, 8).model
        return logits_side_by_side(model, [None, load_lora(model, saved.adapter)])

    for actual in on_ranks(2, work):
        assert_like_merged(actual, [base, saved.merged])


def test_a_spoiled_lora_harms_only_its_own_tokens(tiny):
    model = Runner(tiny("llama"), torch.float32).model
    spoiled, plain = logits_side_by_side(model, [spoiled_lora(model), None])
    assert spoiled.isnan().all()
    torch.testing.assert_close(plain, reference.logits(tiny("llama"), TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"use_dora": True}, "use_dora = True"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ("llama", {"modules_to_save": ["lm_head"]}, "lm_head.weight, which is no factor"),
        ("llama", {"target_modules": ["embed_tokens"]}, "lora_embedding_A, which is no factor"),
        ("llama", {"target_modules": ["lm_head"]}, "changes lm_head"),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "changes model.layers.0.self_attn.kv_b_proj"),
        ("qwen3-moe", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_what_is_left_out_is_named(tiny, tmp_path, name, options, message):
    saved = adapters.save(tiny(name), tmp_path, "plain", **options)
    with pytest.raises(CheckpointError, match=message):
        plan_lora(Runner(tiny(name)).model, saved.adapter)


def test_an_adapter_that_does_not_fit_is_named(tiny, tmp_path):
    folder = adapters.save(tiny("llama"), tmp_path, "plain").adapter
    with pytest.raises(CheckpointError, match=r"q_proj a matrix of \[72, 72\], where the model has \[96, 72\]"):
        plan_lora(Runner(tiny("qwen3")).model, folder)
    model = Runner(tiny("llama")).model
    file = folder / "adapter_model.safetensors"
    factors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in factors.items() if name != min(factors)}, file)
    with pytest.raises(CheckpointError, match="lacks lora_A"):
        plan_lora(model, folder)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="truncated"):
        plan_lora(model, folder)


def test_shared_experts_are_refused(tiny, tmp_path):
    folder = adapters.save(tiny("llama"), tmp_path, "plain").adapter
    stem = "base_model.model.model.layers.0.mlp.shared_expert.up_proj"
    factors = {f"{stem}.lora_A.weight": torch.ones(4, 72), f"{stem}.lora_B.weight": torch.ones(24, 4)}
    save_file(factors, folder / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"changes .*shared_expert\.up_proj"):
        plan_lora(Runner(tiny("qwen2-moe")).model, folder)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    folder = adapters.save(tiny("llama"), tmp_path_factory.mktemp("plain"), "plain").adapter
    return Runner(tiny("llama")).model, folder, json.loads((folder / "adapter_config.json").read_text())


@given(
    key=st.sampled_from(["r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "peft_type"]),
    value=json_values | st.dictionaries(st.sampled_from(["q_proj", "(", "*", "(a*)*b"]), json_values),
)
def test_any_value_in_the_config_is_read_or_refused(plain, key, value):
    model, folder, config = plain
    (folder / "adapter_config.json").write_text(json.dumps(config | {key: value}))
    with contextlib.suppress(CheckpointError):
        assert all(0 <= factors.scale < torch.inf for factors in plan_lora(model, folder).values())
