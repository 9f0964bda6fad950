"""Adapters that PEFT wrote, side by side in one batch, against PEFT or the models that they were merged into."""

import contextlib
import copy
import itertools
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.peft import digest
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.errors import UnsupportedError
from atom_core.kernels import features
from atom_core.layers.embedding import ABSENT_LOGIT
from atom_core.layers.linear import Linear
from atom_core.layers.norm import RMSNorm
from atom_core.layers.pooling import pool
from atom_core.models.base.lora import load_lora, plan_lora, spoiled_lora
from atom_core.models.base.lora.plan import adaptable_layers
from atom_core.runtime.lora import Factors, Lora, LoraRun, Replacement, one_row_each
from atom_core.runtime.sampling import TOP, Sampling
from atom_core.standalone.pages import PagePool, page_size_for
from atom_core.standalone.pooled import PooledRunner
from benchmarks.ranks import Layout, Rank, on_ranks
from tests.support.core.memory import leave_room, without_half_the_experts
from tests.support.marks import slow_except
from tests.support.models import adapters, checkpoints, gguf_files, pooling, quantization, reference
from tests.support.models.adapters import BOTH_ENDS, EXPERTS, SEVEN
from tests.support.strategies import json_values

TOKENS = checkpoints.prompt(13)
_STEPS = [(0, 9), (9, 10), (10, 11), (11, 12), (12, 13)]


@torch.inference_mode()
def logits_side_by_side(model, chosen, tokens=TOKENS):
    """A request for each adapter. They change places between steps, some of which are replayed."""
    pool = PagePool(model, len(chosen), page_size_for(model))
    logits = [[] for _ in chosen]
    for start, end in _STEPS:
        order = list(range(len(chosen)))[:: (-1) ** start]
        hidden = pool.run([Chunk(tokens[start:end], start, [i], lora=chosen[i]) for i in order])
        for i, own in zip(order, hidden, strict=True):
            with model.using_loras([LoraRun(chosen[i], len(own))]):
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "of_mlps"),
    [("nemotron-h", ["up_proj", "down_proj"]), ("granite4", ["input_linear", "output_linear"])],
    ids=["no gate", "a merged gate"],
)
def test_a_mamba_hybrid(tiny, tmp_path, name, of_mlps):
    check(tiny(name), tiny(name), tmp_path, kinds=["plain"], target_modules=["in_proj", "q_proj", *of_mlps])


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


def built(folder, dtype=torch.float32, **overrides):
    """With any vision encoder."""
    model = Backbone().build(Config.read(folder).with_values(overrides), dtype)
    plan_load(model, folder).bind(model.context.device)
    return model


def assert_like_peft(actual, base, trained, tokens=TOKENS):
    """The base model comes first. Each has no chance of the tokens that it lacks."""
    plain = reference.logits(base, [token % checkpoints.VOCABULARY for token in tokens])
    for logits, expected in zip(actual, [plain, *(one.logits(tokens) for one in trained)], strict=True):
        known = expected.shape[1]
        if expected is not plain or max(tokens) < checkpoints.VOCABULARY:
            torch.testing.assert_close(logits[:, :known], expected, atol=1e-4, rtol=0)
        assert (logits[:, known:] == ABSENT_LOGIT).all()
        assert expected is plain or (expected[:, :100] - plain[:, :100]).abs().max() > 0.01


def check_against_peft(base, root, recipes, model=None, tokens=TOKENS):
    trained = [adapters.train(base, root / str(i), seed=i, **recipe) for i, recipe in enumerate(recipes)]
    model = model or built(base)
    loaded = [load_lora(model, one.adapter) for one in trained]
    assert_like_peft(logits_side_by_side(model, [None, *loaded], tokens), base, trained, tokens)


_ALL_LINEAR = {"target_modules": "all-linear"}
_DORA = {"target_modules": SEVEN, "use_dora": True}
_ENDS = [
    {"target_modules": BOTH_ENDS},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": BOTH_ENDS, "use_dora": True, "saves_tables": False},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": [*BOTH_ENDS, "norm", "input_layernorm", "o_proj"]},
    {"trainable_token_indices": [TOKENS[3], 150, TOKENS[0]]},
    {"trainable_token_indices": {"embed_tokens": TOKENS[10:11], "lm_head": [4, 180]}},
    {"target_modules": BOTH_ENDS, "vocab_size": max(TOKENS) + 1},
]
_STACKS = [{"target_parameters": EXPERTS}, {"target_parameters": EXPERTS[1:], "rank_pattern": {"down_proj": 2}}]
_RECIPES = {
    "llama": [*_ENDS, _DORA, {"init_lora_weights": "nora"}, {"init_lora_weights": "mica"}],
    "llama-tied-biased": [*_ENDS, _DORA],
    "phi3": [_ALL_LINEAR | {"use_dora": True}],
    "qwen3": [{"modules_to_save": ["q_norm", "k_norm"]}],
    "gemma3-with-vision": [{"target_modules": SEVEN + BOTH_ENDS}, {"modules_to_save": ["post_attention_layernorm"]}],
    "gemma4": [{"target_modules": SEVEN}, _ALL_LINEAR, {"target_modules": ["embed_tokens_per_layer"]}],
    "gemma4-moe": [{"target_modules": ["router.proj"]} | recipe for recipe in _STACKS],
    "granite-moe": [{"target_modules": BOTH_ENDS}, *_STACKS],
    "qwen3-moe": [{"target_modules": SEVEN}, {"modules_to_save": ["gate"]}],
    "qwen2-moe": [_ALL_LINEAR, *_STACKS],
    "mixtral": [_ALL_LINEAR],
    "gpt-oss": _STACKS,
    "llama4": [{"target_modules": SEVEN}, *_STACKS],
    "deepseek-v3": [_ALL_LINEAR, {"target_modules": ["kv_b_proj"], "use_dora": True}],
    "qwen3-next": [_ALL_LINEAR, {"modules_to_save": ["norm", "q_norm"]}],
    "qwen3.5": [_ALL_LINEAR, {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj"], "use_dora": True}],
    "qwen3.5-moe": [_ALL_LINEAR, *_STACKS],
    "kimi-linear": [{"target_modules": ["q_proj", "f_b_proj", "b_proj", "o_proj"]}],
}


@pytest.mark.parametrize("name", slow_except(["llama-tied-biased", "gemma4", "qwen2-moe", "qwen3.5"], _RECIPES))
def test_each_kind_of_adapter_matches_peft(tiny, tmp_path, name):
    check_against_peft(tiny(name), tmp_path, _RECIPES[name])


_NEW_TOKENS = [
    {"vocab_size": 203, "target_modules": BOTH_ENDS, "use_dora": True},
    {"vocab_size": 202, "modules_to_save": BOTH_ENDS},
    {"vocab_size": 203, "trainable_token_indices": [201, 199, 7]},
]
_WITH_ROOM = {"vocab_size": 205, "stored_vocab_size": checkpoints.VOCABULARY}
_WITH_NEW_TOKENS = [*TOKENS[:5], 201, *TOKENS[6:11], 199, 7]


@pytest.mark.parametrize("tokens", [TOKENS, _WITH_NEW_TOKENS], ids=["old", "new"])
@pytest.mark.parametrize("name", ["llama", "llama-tied-biased"])
def test_new_tokens(tiny, tmp_path, name, tokens):
    check_against_peft(tiny(name), tmp_path, _NEW_TOKENS, built(tiny(name), **_WITH_ROOM), tokens)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_the_decode_loop_matches_peft_though_its_last_layer_skips_tokens(tiny, tmp_path, name):
    base = tiny(name)
    norms = ["k_norm", "post_attention_layernorm"]
    recipes = [_ALL_LINEAR, {"target_modules": BOTH_ENDS, "modules_to_save": norms}]
    trained = [adapters.train(base, tmp_path / str(i), seed=i, **recipe) for i, recipe in enumerate(recipes)]
    model = built(base)
    loras = [load_lora(model, trained[0].adapter), None, load_lora(model, trained[1].adapter)]
    pool = PagePool(model, 3, 32)
    loop = DecodeLoop(model, pool.groups, may_draft=False)
    requests = [
        Request(TOKENS, 13, 20, [[page]] * len(pool.groups), sampling=Sampling(), asked=np.array([TOP]), lora=lora)
        for page, lora in enumerate(loras)
    ]
    sizes = []
    *_, last_layer = model.model.layers.values()
    last_layer.mlp.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    steps = [loop.step([Work(request, count) for request in requests]) for count in (5, 8, 1, 1, 1, 1)]
    assert sizes[0] == 3
    references = [trained[0].logits, partial(reference.logits, base), trained[1].logits]
    for request, logits_of, *outcomes in zip(requests, references, *steps, strict=True):
        text = request.token_ids[: request.length].tolist()
        expected = logits_of(text)[12:-1].log_softmax(1).max(1)
        assert text[13:] == expected.indices.tolist()
        actual = torch.stack([one.values.flatten()[0] for outcome in outcomes for one in outcome.logprobs])
        torch.testing.assert_close(actual, expected.values, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("own_cache")
def test_on_experts_that_are_paged(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 5, "moe_intermediate_size": 256}
    quantized, exact = quantization.save_pair("qwen3-moe", "gptq reordered", tmp_path, **sizes)
    leave_room(monkeypatch, without_half_the_experts(Runner(quantized, torch.float32).model))
    model = Runner(quantized, torch.float32).model
    check_against_peft(exact, tmp_path, _STACKS, model)
    assert 0 < model.pager.resident_bytes < model.pager.bytes / 2


def test_experts_that_were_saved_one_by_one(tiny, tmp_path):
    """As under transformers 4. PEFT converts those itself when it loads them."""
    base = tiny("qwen3-moe")
    folder = adapters.train(base, tmp_path).adapter
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": SEVEN[4:]}))
    factors = {}
    for layer, expert, part in itertools.product(range(2), range(8), SEVEN[4:]):
        stem = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{part}"
        inputs, outputs = (40, 72) if part == "down_proj" else (72, 40)
        factors[f"{stem}.lora_A.weight"] = 0.1 * torch.randn(4, inputs)
        factors[f"{stem}.lora_B.weight"] = 0.1 * torch.randn(outputs, 4)
    save_file(factors, folder / "adapter_model.safetensors")
    trained = adapters.Trained(folder, peft.PeftModel.from_pretrained(copy.deepcopy(reference.load(base)), folder))
    model = built(base)
    assert_like_peft(logits_side_by_side(model, [None, load_lora(model, folder)]), base, [trained])


def test_a_table_that_was_saved_unchanged_is_not_kept(tiny, tmp_path):
    trained = adapters.train(tiny("llama"), tmp_path, target_modules=BOTH_ENDS, saves_tables=True)
    assert not load_lora(built(tiny("llama")), trained.adapter).replacements


@pytest.mark.parametrize("name", slow_except(["deepseek-v4"], checkpoints.ONE_OF_EACH_FAMILY))
def test_no_layer_that_takes_an_adapter_leaves_it_out(tiny, name):
    model = built(tiny(name))
    spoiled = {}
    for path, layer in adaptable_layers(model).items():
        if isinstance(layer, RMSNorm):
            spoiled[path] = Lora(replacements={layer: Replacement(torch.full((layer.size,), torch.nan))})
        elif isinstance(layer, Linear) and not layer.keep_rows:
            factors = Factors(torch.ones(1, layer.in_features), torch.ones(1, layer.out_features), torch.nan)
            spoiled[path] = Lora({layer: [factors]})
    tokens = checkpoints.prompt(40)  # enough for a sparse layer to choose among them
    chunks = [Chunk(tokens, 0, [3 * i, 3 * i + 1, 3 * i + 2], lora=lora) for i, lora in enumerate(spoiled.values())]
    pages = PagePool(model, 3 * len(chunks), page_size_for(model))
    left_out = []
    with torch.inference_mode():
        for path, chunk in zip(spoiled, chunks, strict=True):
            with model.using_loras([LoraRun(chunk.lora, len(tokens))]):
                if model.logits(*pages.run([chunk])).isfinite().all():
                    left_out.append(path)
    assert not left_out


@torch.inference_mode()
@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama-classifier", ["q_proj"]), ("bert-classifier", ["query", "dense"]), ("roberta-classifier", ["value"])],
)
def test_a_classifiers_head(tmp_path, name, targets):
    with torch.inference_mode(False):
        base = pooling.save(name, tmp_path / "base")
    trained = adapters.train(base, tmp_path / "adapter", target_modules=targets, task_type="SEQ_CLS")
    runner = PooledRunner(base, torch.float32)
    model = runner.model
    loras = [load_lora(model, trained.adapter), None]
    pages = PagePool(model, 2, 16)
    step, batch = pages.describe([Chunk(TOKENS, 0, [page], lora=lora) for page, lora in enumerate(loras)])
    pages.plan(batch)
    pooled = pool(model(step), [13, 13], runner.pooling.mode)
    with model.using_loras(one_row_each(loras)):
        actual = model.classifier(pooled)
    pooling.assert_close(actual, torch.stack([trained.logits(TOKENS), *pooling.expected(name, base, [TOKENS])]))


@pytest.mark.parametrize("weight_format", ["compressed int4", "gptq reordered", "fp8 blocks"])
def test_on_a_quantized_base(tmp_path, weight_format):
    quantized, exact = quantization.save_pair("llama", weight_format, tmp_path)
    check_against_peft(exact, tmp_path, [{"kind": "varied"}, _DORA], built(quantized))

    # In 16 bits the weights are repacked, and DoRA reads them back from that layout.
    def gains(model):
        return torch.cat([own.gains for (own,) in load_lora(model, tmp_path / "1").factors.values()])

    torch.testing.assert_close(gains(built(quantized, torch.bfloat16)), gains(built(exact)), atol=0, rtol=2e-3)


@pytest.mark.usefixtures("own_cache")
def test_on_a_gguf_file_that_reorders_queries_and_keys(tmp_path):
    file, exact = gguf_files.save_pair("llama", ["Q8_0", "Q4_K"], tmp_path)
    recipes = [{}, {"kind": "varied"}, _DORA, {"target_modules": BOTH_ENDS}, {"modules_to_save": ["k_proj"]}]
    check_against_peft(exact, tmp_path, recipes, Runner(file, torch.float32).model)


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


@pytest.mark.parametrize("ep", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_kind_of_adapter_under_tp(tiny, tmp_path, ep):
    roomy = checkpoints.copy(tiny("llama-tied-biased"), tmp_path)
    checkpoints.edit_config(roomy, **_WITH_ROOM)
    names = ["qwen2-moe", "gpt-oss", "qwen3.5"]
    served = {tiny(name): (tiny(name), _RECIPES[name]) for name in names}
    served[roomy] = (tiny("llama-tied-biased"), _RECIPES["llama-tied-biased"] + _NEW_TOKENS)
    trained = {
        folder: [adapters.train(base, tmp_path / f"{base.name}-{i}", **recipe) for i, recipe in enumerate(recipes)]
        for folder, (base, recipes) in served.items()
    }

    def work():
        groups = Layout(tp=2, ep=ep).groups()
        models = {folder: Rank(folder, groups, torch.float32, 16, 8).model for folder in served}
        return [
            logits_side_by_side(model, [None, *(load_lora(model, one.adapter) for one in trained[folder])])
            for folder, model in models.items()
        ]

    for results in on_ranks(2, work):
        for actual, (folder, (base, _)) in zip(results, served.items(), strict=True):
            assert_like_peft(actual, base, trained[folder])


def test_an_adapter_that_one_rank_cannot_read_fails_on_all(tiny, tmp_path):
    """Any other would wait for ever in DoRA's sums."""
    base = tiny("llama")
    first, second = (adapters.train(base, tmp_path / str(seed), seed=seed, **_DORA).adapter for seed in range(2))

    def work():
        groups = Layout(tp=2).groups()
        model = Rank(base, groups, torch.float32, 16, 8).model
        for other, message in ((tmp_path / "missing", "missing"), (second, "other files")):
            with pytest.raises(CheckpointError, match=message if groups.tp.rank else "another rank"):
                load_lora(model, other if groups.tp.rank else first)
        return load_lora(model, first).digest

    assert on_ranks(2, work) == [digest(first)] * 2


def test_a_spoiled_lora_harms_only_its_own_tokens(tiny):
    model = Runner(tiny("llama"), torch.float32).model
    spoiled, plain = logits_side_by_side(model, [spoiled_lora(model), None])
    assert spoiled.isnan().all()
    torch.testing.assert_close(plain, reference.logits(tiny("llama"), TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ("llama-tied-biased", {"bias": "all"}, "bias = 'all'"),
        ("llama", {"modules_to_save": ["mlp"]}, "whole MLP"),
        ("llama", {"target_modules": ["lm_head"], "vocab_size": 203}, '"vocab_size": 203, "stored_vocab_size": 199'),
        ("olmo2", {"modules_to_save": ["q_norm"]}, "changes model.layers.0.self_attn.q_norm"),
        ("qwen3-next", {"modules_to_save": ["conv1d"]}, "conv1d"),
        ("qwen3-moe", {"modules_to_save": ["experts"]}, "holds .*experts.down_proj"),
        ("gemma3-with-vision", {"frozen": "^$"}, "trained model.vision_tower.*does not adapt a vision encoder"),
    ],
)
def test_what_is_left_out_is_named(tiny, tmp_path, name, options, message):
    trained = adapters.train(tiny(name), tmp_path, **options)
    with pytest.raises(CheckpointError, match=message):
        plan_lora(built(tiny(name)), trained.adapter)


def test_a_head_needs_a_classifier(tiny, tmp_path):
    trained = adapters.train(pooling.save("llama-classifier", tmp_path / "base"), tmp_path, task_type="SEQ_CLS")
    with pytest.raises(CheckpointError, match="head, score, and this model is not a classifier"):
        plan_lora(built(tiny("llama")), trained.adapter)


def test_a_reranker_that_reads_the_output_layer_refuses_another(tiny, tmp_path):
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "label_token_ids": [3], "num_labels": 1}
    model = Backbone(pools=True).build(Config.read(tiny("qwen3")).with_values(overrides), torch.float32)
    with pytest.raises(CheckpointError, match="output layer of a reranker"):
        plan_lora(model, adapters.train(tiny("qwen3"), tmp_path, target_modules=["lm_head"]).adapter)


def test_a_gpu_refuses_adapters_and_new_tokens(tiny, tmp_path):
    model = built(tiny("llama"))
    plan_lora(model, adapters.train(tiny("llama"), tmp_path).adapter)
    for context, message in ((model.context, "LoRA"), (built(tiny("llama"), **_WITH_ROOM).context, "new tokens")):
        with pytest.raises(UnsupportedError, match=message):
            features.require(features.ON_GPU, context.needs)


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
        assert all(0 <= layer.scale < torch.inf for layer in plan_lora(model, folder).layers.values())
