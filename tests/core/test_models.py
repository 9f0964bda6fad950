"""Every architecture and RoPE type, as a tiny checkpoint, against transformers."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch
import transformers

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import read_headers
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.vision.encoder import token_positions
from atom_core.runtime.images import image_spans
from atom_core.standalone.pages import PagePool
from tests.support.core.logits import PAGES, TOKENS, assert_logits, in_chunks
from tests.support.models import checkpoints, quantization, reference
from tests.support.models.checkpoints import TINY, prompt

MOE = [name for name, entry in TINY.items() if "num_experts_per_tok" in entry.options]


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize("name", [*TINY, "kimi-k3", "llama-nemotron"])
def test_logits(tiny, monkeypatch, name, back_end):
    monkeypatch.setenv("ATOM_KERNELS", back_end)
    runner = Runner(tiny(name), torch.float32)
    expected = reference.logits(tiny(name), TOKENS)
    assert runner.model.context.kernels.name == back_end
    assert_logits(runner.logits(TOKENS), expected)
    for size in (13, 4, 1):
        assert_logits(in_chunks(runner.model, size), expected)


@pytest.mark.parametrize("name", [*(name for name in TINY if name not in checkpoints.HYBRIDS), "llama-nemotron"])
def test_prefix_hit_beside_a_fresh_request(tiny, name):
    model = Runner(tiny(name), torch.float32).model
    pool = PagePool(model, pages=20, page_size=8)
    pool.run([Chunk(TOKENS, 0, PAGES)])
    tail = prompt(19, seed=1)
    fresh = prompt(21, seed=2)
    hit, miss = pool.run([Chunk(tail, 40, [*PAGES[:5], 12, 13, 14]), Chunk(fresh, 0, [15, 16, 17])])
    assert_logits(model.logits(hit), reference.logits(tiny(name), TOKENS[:40] + tail)[40:])
    assert_logits(model.logits(miss), reference.logits(tiny(name), fresh))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_half_precision_errs_no_more_than_transformers(tiny, name, dtype):
    exact = reference.logits(tiny(name), TOKENS)
    theirs = (reference.logits(tiny(name), TOKENS, dtype) - exact).norm()
    assert 0 < (Runner(tiny(name), dtype).logits(TOKENS) - exact).norm() <= theirs


@pytest.mark.parametrize("name", [*(name for name in TINY if name.startswith("rope")), "phi3-longrope"])
def test_older_spelling_of_rope(tiny, tmp_path, name):
    folder = checkpoints.copy(tiny(name), tmp_path)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    checkpoints.edit_config(
        folder, ["rope_parameters"], rope_theta=theta, rope_scaling=scaling if len(scaling) > 1 else None
    )
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        (
            "gemma3",
            {
                "rope_theta": 500.0,
                "rope_local_base_freq": 40.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
                "layer_types": None,
            },
        ),
        (
            "olmo3",
            {
                "rope_theta": 500.0,
                "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
            },
        ),
    ],
)
def test_older_spelling_of_a_rope_for_each_kind_of_layer(tiny, tmp_path, name, older):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.edit_config(folder, ["rope_parameters"], **older)
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


@pytest.mark.parametrize(("name", "original"), [("phi3-longrope", 256), ("rope-dynamic", 512)])
def test_a_rope_that_depends_on_the_length(tiny, tmp_path, name, original):
    folder = checkpoints.copy(tiny(name), tmp_path)  # since transformers' model remembers its longest sequence
    ids = prompt(original + 90)
    assert_logits(Runner(folder).logits(ids[:original]), reference.logits(folder, ids[:original]))
    with pytest.raises(ValueError, match=f"serves {original} tokens.*context_length"):
        Runner(folder).logits(ids[: original + 1])
    assert_logits(Runner(folder, context_length=len(ids)).logits(ids), reference.logits(folder, ids))


@pytest.mark.parametrize(("name", "derived"), [("gemma2", "layer_types"), ("smollm3", "no_rope_layers")])
def test_a_list_of_layers_that_is_left_out(tiny, tmp_path, name, derived):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.edit_config(folder, [derived])
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


def test_gemma_scales_the_embeddings_that_it_looks_up_and_no_others(tiny):
    model = Runner(tiny("gemma3")).model
    pool = PagePool(model, pages=12, page_size=8)
    step, batch = pool.describe([Chunk(TOKENS, 0, PAGES)])
    pool.plan(batch)
    embeddings = model.embed(step.token_ids)
    torch.testing.assert_close(embeddings, reference.load(tiny("gemma3")).get_input_embeddings()(step.token_ids))
    assert_logits(model.logits(model(replace(step, embeddings=embeddings))), reference.logits(tiny("gemma3"), TOKENS))


@pytest.mark.parametrize("name", ["llama4-text-only", "gemma4-moe", "gemma4-unified", "mistral3", "qwen2.5-vl"])
def test_on_a_gpu_the_host_keeps_a_model_whose_images_atom_would_lose(tiny, name):
    model = Backbone().build(Config.read(tiny(name)), torch.float32)
    source = Source(str(tiny(name)))
    source.check(model)
    with pytest.raises(UnsupportedError, match="only on a CPU"):
        source.check(model, on_gpu=True)


def test_a_soft_cap_does_not_hide_an_infinite_logit(tiny, tmp_path):
    folder = checkpoints.copy(tiny("gemma2"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][3, 0].fill_(torch.inf))
    with pytest.raises(FloatingPointError, match="not finite"):
        Runner(folder).logits(TOKENS)


@pytest.mark.parametrize("weight_format", ["fp8 blocks", "compressed int4"])
def test_merged_projections_that_are_quantized(tmp_path, weight_format):
    quantized, dequantized = quantization.save_pair("phi3", weight_format, tmp_path)
    assert_logits(Runner(quantized, torch.float32).logits(TOKENS), reference.logits(dequantized, TOKENS))


def test_windows_without_layer_types(tiny, tmp_path):
    folder = checkpoints.copy(tiny("qwen2-mixed-windows"), tmp_path)
    checkpoints.edit_config(folder, ["layer_types"])
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny("qwen2-mixed-windows"), TOKENS))


def test_prompt_longer_than_a_step(tiny):
    runner = Runner(tiny("mistral"))
    runner.model.context.max_tokens = 32
    assert_logits(runner.logits(TOKENS), reference.logits(tiny("mistral"), TOKENS))
    prompts = [TOKENS, TOKENS[:3]]
    assert runner.generate(prompts, 6) == reference.greedy(tiny("mistral"), prompts, 6)


def test_recurring_steps_are_replayed_without_python(tiny):
    model = Runner(tiny("qwen3")).model
    calls = []
    model.model.register_forward_hook(lambda *_: calls.append(None))
    assert_logits(in_chunks(model, 1), reference.logits(tiny("qwen3"), TOKENS))
    assert len(calls) == 2


def test_a_model_that_computes_in_torch_is_not_replayed(tiny, monkeypatch, caplog):
    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: forward(self, x).clone())
    with caplog.at_level(logging.WARNING):
        assert_logits(in_chunks(Runner(tiny("llama")).model, 1), reference.logits(tiny("llama"), TOKENS))
    assert "cannot be replayed" in caplog.text


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        ([[]], ValueError, "at least one"),
        ([[1, 199]], ValueError, "199 is outside"),
        (["text"], TypeError, "token ids"),
    ],
)
def test_bad_prompts(tiny, prompts, error, message):
    with pytest.raises(error, match=message):
        Runner(tiny("llama")).generate(prompts, 1)


@pytest.mark.parametrize("name", [name for name in MOE if name not in ("gpt-oss", "llama4")])
def test_experts_in_stacks_under_transformers_own_names(tiny, tmp_path, name):
    """save_pretrained writes the released names by default, which every other test loads."""
    checkpoints.random_model(name).save_pretrained(tmp_path, save_original_format=False)
    assert any(len(tensor.shape) == 3 and "experts" in key for key, tensor in read_headers(tmp_path).items())
    assert_logits(Runner(tmp_path).logits(TOKENS), reference.logits(tiny(name), TOKENS))


@pytest.mark.parametrize(
    "spelling", [{"rotary_dim": 8}, {"partial_rotary_factor": 0.5}, {"rotary_dim": 8, "partial_rotary_factor": 0.5}]
)
def test_partial_rotary_is_applied_once(tiny, tmp_path, spelling):
    folder = checkpoints.copy(tiny("minimax-m2"), tmp_path)
    checkpoints.edit_config(folder, ["rope_parameters", "partial_rotary_factor"], rope_theta=5e6, **spelling)
    runner = Runner(folder)
    assert len(runner.model.model.rope.frequencies) == 4
    assert_logits(runner.logits(TOKENS), reference.logits(tiny("minimax-m2"), TOKENS))


def test_draft_layers_are_skipped_but_no_others(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v3"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.ones(2)}))
    checkpoints.edit_config(folder, num_nextn_predict_layers=1)
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny("deepseek-v3"), TOKENS))
    checkpoints.edit_config(folder, num_nextn_predict_layers=0)
    with pytest.raises(CheckpointError, match=r"Unexpected tensors: model\.layers\.3"):
        Runner(folder)


def test_router_bias_stays_float32_in_a_bfloat16_model(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v3-split-rope"), tmp_path)
    gate = "model.layers.2.mlp.gate"
    equal_scores = {
        f"{gate}.weight": torch.zeros(12, 72),
        f"{gate}.e_score_correction_bias": 7 + 0.001 * torch.arange(12),
    }
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(equal_scores))
    runner = Runner(folder, torch.bfloat16)
    runner.logits([1])
    buffers = runner.model.context.buffers
    assert buffers.topk_ids(1, 3).tolist() == [[11, 10, 9]]
    assert buffers.topk_weights(1, 3)[0].tolist() == pytest.approx([2.5 / 3] * 3)


@pytest.mark.parametrize("name", checkpoints.HYBRIDS)
def test_a_new_request_never_sees_its_slots_last_owner(tiny, name):
    model = Runner(tiny(name)).model
    pool = PagePool(model, pages=12, page_size=8)
    pool.run([Chunk(TOKENS, 0, PAGES)])
    assert_logits(model.logits(*pool.run([Chunk([5], 0, PAGES)])), reference.logits(tiny(name), [5]))


@pytest.mark.parametrize("name", [name for name in checkpoints.SEEING if "qwen3" in name or "kimi" in name])
def test_two_images_of_different_sizes(tiny, name):
    model = Backbone().build(Config.read(tiny(name)), torch.float32)
    plan_load(model, tiny(name)).bind(torch.device("cpu"))
    grids = torch.tensor([[1, 4, 6], [1, 8, 2]])
    first = [checkpoints.IMAGE] * 6
    second = [checkpoints.IMAGE] * 4
    ids = torch.tensor([*TOKENS[:3], *first, *TOKENS[3:5], *second, *TOKENS[5:9]])
    is_image = ids == checkpoints.IMAGE
    pixels = torch.randn(40, *model.vision_encoder.shape.patch, generator=torch.manual_seed(0))

    pool = PagePool(model, pages=12, page_size=8)
    step, batch = pool.describe([Chunk(ids.tolist(), 0, PAGES)])
    pool.plan(batch)
    embeddings = model.embed(ids)
    inputs = {"pixel_values": pixels, "image_grid_thw": grids}
    embeddings[is_image], deepstack = model.split_embeddings(torch.cat(model.vision_encoder(pixels, grids)))
    if deepstack is not None:
        step = replace(step, deepstack=torch.zeros(len(ids), *deepstack.shape[1:]).index_put_((is_image,), deepstack))
    if model.position_axes:
        step = replace(step, positions=token_positions(len(ids), list(zip((3, 11), grids.tolist(), strict=True)), 2))
        inputs["mm_token_type_ids"] = is_image[None].long()
    with torch.inference_mode():
        expected = reference.load(tiny(name))(ids[None], **inputs).logits[0]
    assert_logits(model.logits(model(replace(step, embeddings=embeddings))), expected)
    assert Runner(tiny(name)).model.vision_encoder is None


@pytest.mark.parametrize("back_end", ["cpu", "reference"])
@pytest.mark.parametrize("prefix_hit", [0, 8], ids=["cold", "after a hit within an image"])
def test_the_tokens_of_an_image_see_one_another(tiny, monkeypatch, back_end, prefix_hit):
    monkeypatch.setenv("ATOM_KERNELS", back_end)
    folder = tiny("gemma3-with-vision")
    model = Backbone().build(Config.read(folder), torch.float32)
    plan_load(model, folder).bind(torch.device("cpu"))
    image = [checkpoints.IMAGE] * checkpoints.GEMMA_IMAGE_TOKENS
    ids = torch.tensor([*TOKENS[:3], *image, *TOKENS[3:5], *image, *TOKENS[5:9]])
    is_image = ids == checkpoints.IMAGE
    pixels = torch.randn(2, 3, 32, 32, generator=torch.manual_seed(0))
    embeddings = model.embed(ids)
    embeddings[is_image] = torch.cat(model.vision_encoder(pixels))

    pool = PagePool(model, pages=12, page_size=8)
    for start in (0, prefix_hit):
        step, batch = pool.describe([Chunk(ids[start:].tolist(), start, PAGES)])
        pool.plan(replace(batch, image_spans=image_spans([start], [len(ids) - start], [[range(3, 19), range(21, 37)]])))
        actual = model.logits(model(replace(step, embeddings=embeddings[start:])))
    with torch.inference_mode():
        expected = reference.load(folder)(ids[None], pixel_values=pixels, token_type_ids=is_image[None].long()).logits[
            0
        ]
    assert_logits(actual, expected[prefix_hit:])


def test_a_step_that_ends_within_an_image_is_an_error():
    with pytest.raises(ValueError, match="ends within an image"):
        image_spans([0], [10], [[range(3, 19)]])


@pytest.mark.parametrize("name", [*checkpoints.HYBRIDS, "kimi-k3"])
def test_a_prefix_hit_on_recurrent_state(tiny, name):
    """As in vLLM, each page names a slot of state."""
    model = Runner(tiny(name)).model
    pool = PagePool(model, pages=20, page_size=8, state_by_page=True)
    pool.run([Chunk(TOKENS[:40], 0, PAGES)])
    pool.run([Chunk(TOKENS[40:], 40, PAGES)])
    tail = prompt(19, seed=1)
    (hit,) = pool.run([Chunk(tail, 40, [*PAGES[:5], 12, 13, 14])])
    assert_logits(model.logits(hit), reference.logits(tiny(name), TOKENS[:40] + tail)[40:])


@pytest.mark.parametrize(
    ("name", "saved", "released"),
    [
        ("gemma4", ["per_layer_config"], {"global_head_dim": 32}),
        ("llama4", ["layer_types", "moe_layers"], {"attn_temperature_tuning": 4}),
        (
            "minimax-m3",
            [
                "layer_types",
                "mlp_layer_types",
                "index_n_heads",
                "index_head_dim",
                "index_block_size",
                "index_topk_blocks",
            ],
            {
                "hidden_act": "swigluoai",
                "moe_layer_freq": [0, 1, 1],
                "sparse_attention_config": {
                    "sparse_attention_freq": [0, 1, 1],
                    "sparse_num_index_heads": 2,
                    "sparse_index_dim": 12,
                    "sparse_block_size": 5,
                    "sparse_topk_blocks": 3,
                },
            },
        ),
    ],
)
def test_the_released_spelling_of_a_config(tiny, tmp_path, name, saved, released):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.edit_config(folder, saved, **released)
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


def test_experts_chosen_by_token_id_when_embeddings_are_given(tiny):
    model = Runner(tiny("deepseek-v4")).model
    pool = PagePool(model, pages=12, page_size=8)
    pool.run([Chunk(prompt(len(TOKENS), seed=1), 0, PAGES)])
    step, batch = pool.describe([Chunk(TOKENS, 0, PAGES)])
    pool.plan(batch)
    hidden = model(replace(step, embeddings=model.embed(step.token_ids)))
    assert_logits(model.logits(hidden), reference.logits(tiny("deepseek-v4"), TOKENS))


def test_deepseek_v4_as_released(tmp_path):
    """Its own names and config, FP8 blocks with scales that are powers of two, and FP4 experts stored as int8."""
    kinds = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}}
    checkpoints.random_model(
        "deepseek-v4", hidden_size=96, moe_intermediate_size=64, intermediate_size=64, **kinds
    ).save_pretrained(dequantized := tmp_path / "dequantized")
    folder = checkpoints.copy(dequantized, tmp_path)
    exact_weights = {}

    def release(tensors):
        for key in list(tensors):
            name = key.removeprefix("model.")
            stored = {"weight": tensors.pop(key)}
            for old, new in (
                ("embed_tokens", "embed"),
                ("hc_head.hc", "hc_head"),
                ("attn.norm", "attn.kv_norm"),
                ("lm_head", "head"),
            ):
                name = name.replace(old, new)
            if ".experts." in name:
                blocks, scales, exact = quantization.random_mxfp4(1, *stored["weight"].shape)
                stored = {"weight": blocks[0].flatten(1).view(torch.int8), "scale": scales[0]}
                exact_weights[key] = exact[0].T.contiguous()
            elif re.search(r"attn\.w|shared_experts", name):
                values = (stored["weight"] * 256).to(torch.float8_e4m3fn)
                scales = torch.full([-(-size // 128) for size in values.shape], 127 - 8, dtype=torch.uint8)
                stored = {"weight": values, "scale": scales}
                exact_weights[key] = values.float() / 256
            tensors[name] = stored["weight"]
            if "scale" in stored:
                tensors[name.replace(".weight", ".scale")] = stored["scale"].view(torch.float8_e8m0fnu)
        tensors["mtp.0.norm.weight"] = torch.ones(96)

    checkpoints.edit_tensors(folder, release)
    checkpoints.edit_tensors(dequantized, lambda tensors: tensors.update(exact_weights))
    checkpoints.edit_config(
        folder,
        ["layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"],
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
        qk_rope_head_dim=8,
        rope_scaling={"type": "yarn", "factor": 8, "original_max_position_embeddings": 64},
        quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    )
    assert_logits(Runner(folder).logits(prompt(300)), reference.logits(dequantized, prompt(300)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama4", {"num_local_experts": 0, "moe_layers": [], "interleave_moe_layer_step": 0}), ("gemma4-unified", {})],
    ids=["a dense Llama 4", "Gemma 4 Unified's language model alone"],
)
def test_a_language_model_without_experts(tmp_path, name, changes):
    model = checkpoints.random_model(name, **changes)
    if name == "gemma4-unified":
        whole = model
        model = transformers.Gemma4UnifiedForCausalLM(whole.config.text_config)
        model.model = whole.model.language_model
        model.lm_head = whole.lm_head
    model.save_pretrained(tmp_path)
    assert_logits(Runner(tmp_path, torch.float32).logits(TOKENS), reference.logits(tmp_path, TOKENS))
