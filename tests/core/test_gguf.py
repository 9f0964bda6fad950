"""GGUF files: their weights, their settings, their tokenizers, and what may be wrong with them."""

import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner, machine
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.gguf import blocks, omissions
from atom_core.checkpoint.names import GGUF_LINK
from atom_core.kernels.reference.dequantize import dequantize
from benchmarks.ranks import Layout
from tests.support.cli import run
from tests.support.core.logits import TOKENS, assert_logits, assert_near, in_chunks
from tests.support.core.parallel import assert_like_one_rank
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import gguf_files, reference
from tests.support.models.gguf_files import FAMILIES, TYPES, save_pair, write
from tests.support.strategies import seeds

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def small():
    return gguf_files.contents("llama", ["Q4_K"], num_hidden_layers=1)[:2]


@pytest.fixture(scope="module")
def sound(small, tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "model.gguf", *small)


@given(kind=st.sampled_from(list(blocks.BLOCK_TYPES)), rows=st.integers(1, 9), width=st.integers(1, 3), seed=seeds)
def test_blocks_decode_as_the_gguf_package_decodes_them(cpu, kind, rows, width, seed):
    torch.manual_seed(seed)
    stored = gguf_files.random_blocks(kind, rows, 256 * width)
    expected = torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
    for kernels in (REFERENCE, cpu):
        matrix = blocks.to_matrix(kind, torch.tensor(stored), 256 * width, kernels.layout)
        assert torch.equal(dequantize(matrix), expected)


def test_no_released_type_is_lost():
    assert set(TYPES) >= {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4"}


# In memory each small scale takes a whole byte, NVFP4's two, a ternary code two bits, and IQ3_S's four.
WIDER_IN_MEMORY = dict.fromkeys(["Q2_K", "TQ1_0", "IQ2_XS", "IQ1_M", "IQ1_S"], 1.23) | {"IQ3_S": 1.26}
WIDER_IN_MEMORY |= dict.fromkeys(["NVFP4", "IQ3_XXS", "IQ2_S", "IQ2_XXS"], 1.16)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_matches_its_dequantized_copy_and_stays_small(tmp_path, kind):
    file, dequantized = save_pair("llama-tied-biased", [kind], tmp_path)
    expected = reference.logits(dequantized, TOKENS)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)
    rounded = Runner(file, torch.float16)
    assert_near(rounded, expected)
    assert rounded.model.weight_bytes < WIDER_IN_MEMORY.get(kind, 1.05) * file.stat().st_size


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_mixed_types(tmp_path, name):
    file, dequantized = save_pair(name, TYPES[:-1], tmp_path)
    runner = Runner(file, torch.float32)
    expected = reference.logits(dequantized, TOKENS)
    assert_logits(runner.logits(TOKENS), expected)
    assert_logits(in_chunks(runner.model, 1, page_size=128 if name == "deepseek-v4" else 8), expected)
    assert run("verify", file, "--json")["matches"]


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "gemma4-moe", "deepseek-v4"])
def test_nvfp4_has_a_scale_for_each_matrix_and_each_expert(tmp_path, name):
    file, dequantized = save_pair(name, ["NVFP4"], tmp_path)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(dequantized, TOKENS))


@pytest.mark.parametrize(
    ("kind", "dtype", "kept"),
    [
        ("Q8_0", torch.float32, torch.float32),
        ("Q8_0", torch.float16, torch.bfloat16),
        ("F16", torch.float32, torch.float16),
    ],
)
def test_the_halves_of_mla_are_joined_in_16_bits_unless_that_would_spoil_exactness(tmp_path, kind, dtype, kept):
    file, dequantized = save_pair("deepseek-v2-lite", [kind], tmp_path)
    runner = Runner(file, dtype)
    assert runner.model.model.layers["0"].self_attn.kv_b_proj.matrix.weight.dtype == kept
    assert_near(runner, reference.logits(dequantized, TOKENS))


def test_keys_as_other_converters_write_them(tmp_path):
    metadata, tensors, model = gguf_files.contents("granite", ["F16"])
    of_granite_4 = {"attention.head_count_kv": [2, 2], "ssm.state_size": 8, "expert_shared_feed_forward_length": 256}
    file = write(tmp_path / "granite.gguf", metadata | {f"granite.{k}": v for k, v in of_granite_4.items()}, tensors)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].detach())

    metadata, tensors, model = gguf_files.contents("qwen2-moe", ["F16"], num_experts_per_tok=4)
    del metadata["qwen2moe.expert_feed_forward_length"]
    file = write(tmp_path / "qwen.gguf", metadata, tensors)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].detach())


def test_ranks_cut_through_super_blocks(tmp_path):
    names = ["llama-tied-biased", "granite-moe", "deepseek-v2-lite"]
    files = [save_pair(name, ["Q4_K", "Q6_K", "Q5_K"], tmp_path / name)[0] for name in names]
    assert_like_one_rank([locate(file) for file in files], [Layout(tp=2), Layout(tp=2, ep=2), Layout(pp=2)])


def test_a_split_file_loads_from_any_part_and_names_a_lost_one(small, sound, tmp_path):
    write(tmp_path / "model.gguf", *small, split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    expected = Runner(sound).logits(TOKENS)
    assert Runner(first).logits(TOKENS).equal(expected)
    assert Runner(third).logits(TOKENS).equal(expected)
    with pytest.raises(CheckpointError, match="is one of 3 parts"):
        Runner(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(CheckpointError, match="is not part 2"):
        Runner(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {second.name}"):
        Runner(first)


def test_a_file_with_no_suffix_and_a_deleted_cache(sound, tmp_path):
    expected = Runner(sound).logits(TOKENS)
    blob = shutil.copy(sound, tmp_path / "sha256-0123")
    assert Runner(blob).logits(TOKENS).equal(expected)
    shutil.rmtree(machine.cache_folder())
    assert Runner(blob).logits(TOKENS).equal(expected)


def test_a_file_that_is_replaced_is_read_again(small, tmp_path):
    metadata, tensors = small
    before = Runner(write(tmp_path / "model.gguf", metadata, tensors)).logits(TOKENS)
    changed = write(tmp_path / "model.gguf", metadata | {"llama.rope.freq_base": 50.0}, tensors)
    assert not Runner(changed).logits(TOKENS).allclose(before, atol=0.1)


_NVFP4_UP = {"blk.0.ffn_up.weight": (np.zeros((256, 144), "uint8"), "NVFP4")}


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture rwkv7"),
        ({"general.type": "adapter"}, {}, "GGUF adapter"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "final_logit_softcapping = 30.0"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count = 8"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, r"head_count_kv = \[2, 4\]"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_attn_factor": 0.9}, {}, "yarn_attn_factor"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"general.sampling.mirostat": 2}, {}, "mirostat = 2"),
        ({"general.sampling.top_p": 1.5}, {}, "top_p = 1.5"),
        ({"llama.block_count": "two"}, {}, "block_count is not of the type int"),
        ({"llama.block_count": 2}, {}, "Missing tensors"),
        ({"llama.feed_forward_length": 512}, {}, r"ffn_gate.weight has shape \[256, 256\], expected \[512, 256\]"),
        ({}, {"blk.0.attn_gate.weight": (np.ones(4, "float32"), "F32")}, "Unexpected tensors: blk.0.attn_gate"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((256, 292), "uint8"), "Q8_K")}, "type Q8_K"),
        ({}, {"blk.0.ffn_up.scale": (np.ones(1, "float32"), "F32")}, "Unexpected tensors: blk.0.ffn_up.scale"),
        ({}, _NVFP4_UP | {"blk.0.ffn_up.scale": (np.ones(2, "float32"), "F32")}, "scale is not one finite number"),
        ({}, _NVFP4_UP | {"blk.0.ffn_up.scale": (np.full(1, np.nan, "float32"), "F32")}, "not one finite number"),
        ({}, {"output_norm.weight": (np.zeros(144, "uint8"), "Q4_K")}, "quantized"),
    ],
)
def test_refusals(small, tmp_path, keys, extra, message):
    metadata, tensors = small
    with pytest.raises(CheckpointError, match=message):
        Runner(write(tmp_path / "model.gguf", metadata | keys, tensors | extra))


@given(data=st.data())
def test_a_cut_file_is_refused(sound, data):
    content = sound.read_bytes()
    cut = sound.with_name("cut.gguf")
    cut.write_bytes(content[: data.draw(st.integers(0, 9000) | st.integers(0, len(content) - 1))])
    with pytest.raises(CheckpointError, match=r"truncated|not a GGUF file"):
        Runner(cut)


@given(data=st.data(), value=st.sampled_from([0, 1, 9, 255, 2**31, 2**32 - 1]))
def test_a_damaged_header_is_read_or_refused(sound, data, value):
    content = bytearray(sound.read_bytes())
    tensor_infos = content.index(b"token_embd.weight")
    struct.pack_into(
        "<I", content, data.draw(st.integers(0, 700) | st.integers(tensor_infos, tensor_infos + 700)), value
    )
    damaged = sound.with_name("damaged.gguf")
    damaged.write_bytes(content)
    try:
        runner = Runner(damaged)
    except CheckpointError:
        return
    assert runner.model.weight_bytes == Runner(sound).model.weight_bytes


def _edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


def _replace(name, make):
    return lambda folder: ((folder / name).unlink(), make(folder / name))


_CACHE_DAMAGE = {
    "edited": _edit("config.json", '"rope_theta": 10000.0', '"rope_theta": 10001.0'),
    "cut": lambda folder: os.truncate(folder / "tokenizer.json", 100),
    "lost a file": lambda folder: (folder / "generation_config.json").unlink(),
    "half-written": lambda folder: (folder / "checksum").unlink(),
    "gained a file": lambda folder: (folder / "chat_template.jinja").write_text("other"),
    "links elsewhere": _replace(GGUF_LINK, lambda path: path.symlink_to("config.json")),
    "a folder for a file": _replace("config.json", os.mkdir),
    "a pipe for a file": _replace("checksum", os.mkfifo),
    "a file for the folder": lambda folder: (shutil.rmtree(folder), folder.touch()),
}


@pytest.mark.parametrize("damage", _CACHE_DAMAGE)
def test_a_damaged_cache_is_made_again(sound, damage):
    def contents():
        return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}

    folder = locate(sound, tokenizer=True)
    before = contents()
    _CACHE_DAMAGE[damage](folder)
    assert folder.is_file() or contents() != before
    assert locate(sound, tokenizer=True) == folder
    assert contents() == before
    assert list(folder.parent.iterdir()) == [folder]


def test_a_sound_cache_is_kept_until_atom_changes(sound, monkeypatch):
    folder = locate(sound)
    written = (folder / "config.json").stat().st_ino
    assert (locate(sound) / "config.json").stat().st_ino == written
    monkeypatch.setattr(machine, "version_of", lambda name: "a later one")
    assert locate(sound) != folder


def settings_of(metadata, tensors, folder, name="config.json"):
    return json.loads((locate(write(folder / "model.gguf", metadata, tensors)) / name).read_text())


_MISTRAL_7B = {"llama.embedding_length": 4096, "llama.feed_forward_length": 14336, "llama.attention.key_length": 128}
_MISTRAL_7B |= {"llama.attention.head_count": 32, "llama.attention.head_count_kv": 8}


@pytest.mark.parametrize(
    ("keys", "context", "window"),
    [
        (_MISTRAL_7B | {"general.name": "zephyr-7b-beta"}, 4096, 4096),
        ({"general.name": "mistralai_mistral-7b-v0.1"}, 4096, 4096),
        ({"general.base_model.0.name": "Mistral 7B v0.1"}, 4096, 4096),
        ({"general.name": "Ministral 8B Instruct 2410", "llama.rope.freq_base": 1e8}, 32768, 32768),
        ({"general.name": "Mistral 7B v0.1", "llama.attention.sliding_window": 4096}, 65536, 4096),
        ({"general.name": "Mistral 7B v0.1", "llama.context_length": 2048}, 2048, None),
        (_MISTRAL_7B | {"general.name": "Mistral 7B Instruct v0.3", "llama.rope.freq_base": 1e6}, 65536, None),
        (_MISTRAL_7B | {"general.name": "Llama 3 8B", "llama.rope.freq_base": 5e5}, 65536, None),
        ({"general.name": "Mistral Small 24B", "llama.rope.freq_base": 1e8}, 65536, None),
        ({"general.name": "h2o-danube-1.8b-chat", "llama.context_length": 16384}, 4096, 4096),
        ({"general.name": "h2o-danube2-1.8b-chat", "llama.context_length": 8192}, 8192, None),
        ({"general.name": "Phi-3-mini-4k-instruct", "llama.context_length": 4096}, 2048, 2048),
        ({"general.name": "LLaMA v2"}, 65536, None),
    ],
    ids=lambda value: value.get("general.name", "a fine-tune") if isinstance(value, dict) else None,
)
def test_a_mistral_that_lost_its_window_serves_no_longer_context(small, tmp_path, keys, context, window):
    metadata, tensors = small
    config = settings_of(metadata | {"llama.context_length": 65536} | keys, tensors, tmp_path)
    assert (config["max_position_embeddings"], config.get("sliding_window")) == (context, window)


def test_the_runner_applies_a_lost_window(tmp_path, monkeypatch):
    metadata, tensors, model = gguf_files.contents("mistral", ["F16"])
    window = metadata.pop("llama.attention.sliding_window")
    monkeypatch.setattr(omissions, "_WINDOWED", [omissions._WINDOWED[0]._replace(window=window)])
    file = write(tmp_path / "model.gguf", metadata | {"general.name": "Mistral"}, tensors)
    assert len(TOKENS) > window
    assert_logits(Runner(file, torch.float32).logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].detach())


@pytest.mark.parametrize(
    ("name", "released", "groups"), [("deepseek-v3", (256, 7168), (8, 4)), ("deepseek-v2", (160, 5120), (8, 3))]
)
def test_an_older_deepseek_gets_its_groups_of_experts_or_is_refused(tmp_path, name, released, groups):
    metadata, tensors, _ = gguf_files.contents(name, ["F16"])
    older = {key: value for key, value in metadata.items() if "expert_group" not in key}
    with pytest.raises(CheckpointError, match=r"lacks deepseek2\.expert_group_count"):
        settings_of(older, tensors, tmp_path)
    sizes = dict(zip(("deepseek2.expert_count", "deepseek2.embedding_length"), released, strict=True))
    config = settings_of(older | sizes, tensors, tmp_path)
    assert (config["n_group"], config["topk_group"]) == groups


def test_sampling_defaults_reach_the_hosts(small, tmp_path):
    metadata, tensors = small
    stored = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    defaults = settings_of(metadata | stored, tensors, tmp_path, "generation_config.json")
    assert (defaults["temperature"], defaults["top_k"], defaults["top_p"]) == (0.6, 20, 0.95)


def test_suppressed_tokens_go_back_into_the_generation_config_with_a_warning(small, tmp_path, caplog):
    metadata, tensors = small
    defaults = settings_of(
        metadata | {"tokenizer.ggml.suppress_tokens": [5]}, tensors, tmp_path, "generation_config.json"
    )
    assert defaults["suppress_tokens"] == [5]
    assert "never to sample the tokens [5]" in caplog.text


def test_inspect(sound):
    report = run("inspect", sound, "--json")
    assert report["format"] == "gguf"
    assert set(report["bytes_by_dtype"]) == {"Q4_K", "float32"}
    assert report["per_rank"][0]["weight_bytes"] == sum(report["bytes_by_dtype"].values())
