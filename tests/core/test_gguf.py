"""GGUF files: their weights, their settings, their tokenizers, and what may be wrong with them."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from atom_core import CheckpointError, Runner, machine
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.gguf import blocks
from atom_core.kernels.reference.dequantize import dequantize
from benchmarks.ranks import Layout
from tests import gguf_files, reference
from tests.core.strategies import seeds
from tests.core.test_cli import run
from tests.core.test_models import TOKENS, assert_logits, in_chunks
from tests.core.test_parallel import assert_like_one_rank
from tests.core.test_rounded_models import assert_near
from tests.gguf_files import TYPES, save_with_twin, write

pytestmark = pytest.mark.usefixtures("own_cache")

FAMILIES = [
    "llama-tied-biased",
    "rope-llama3",
    "rope-linear",
    "rope-yarn",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2-moe",
    "qwen3-moe",
    "granite",
    "granite-moe",
    "deepseek-v2",
    "deepseek-v2-lite",
    "deepseek-v3",
]
TEXTS = st.text() | st.lists(st.sampled_from([" ", "  ", "\n", "the", "It's", "1234", "é", "你好", "🦙", ".!"])).map(
    "".join
)


@pytest.fixture(scope="module")
def small():
    return gguf_files.contents("llama", ["Q4_K"], num_hidden_layers=1)[:2]


@pytest.fixture(scope="module")
def sound(small, tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "model.gguf", *small)


@given(kind=st.sampled_from(list(blocks.BLOCK_TYPES)), rows=st.integers(1, 9), width=st.integers(1, 3), seed=seeds)
def test_blocks_decode_as_the_gguf_package_decodes_them(kind, rows, width, seed):
    torch.manual_seed(seed)
    stored = gguf_files.random_blocks(kind, rows, 256 * width)
    expected = torch.tensor(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BYTES_AT_A_TIME", 1000)
        assert torch.equal(dequantize(blocks.to_matrix(kind, torch.tensor(stored), 256 * width)), expected)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_matches_its_twin_and_stays_small(tmp_path, kind):
    file, twin = save_with_twin("llama-tied-biased", [kind], tmp_path)
    expected = reference.logits(twin, TOKENS)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)
    rounded = Runner(file, torch.float16)
    assert_near(rounded, expected)
    assert rounded.model.weight_bytes < 1.05 * file.stat().st_size


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_mixed_types(tmp_path, name):
    file, twin = save_with_twin(name, TYPES[:-1], tmp_path)
    runner = Runner(file, torch.float32)
    expected = reference.logits(twin, TOKENS)
    assert_logits(runner.logits(TOKENS), expected)
    assert_logits(in_chunks(runner.model, 1), expected)
    assert run("verify", file, "--json")["matches"]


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
    files = [save_with_twin(name, ["Q4_K", "Q6_K", "Q5_K"], tmp_path / name)[0] for name in names]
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


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture gemma3"),
        ({"general.type": "adapter"}, {}, "GGUF adapter"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "final_logit_softcapping = 30.0"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count = 8"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, r"head_count_kv = \[2, 4\]"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_attn_factor": 0.9}, {}, "yarn_attn_factor"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.block_count": "two"}, {}, "block_count is not of the type int"),
        ({"llama.block_count": 2}, {}, "Missing tensors"),
        ({"llama.feed_forward_length": 512}, {}, r"ffn_gate.weight has shape \[256, 256\], expected \[512, 256\]"),
        ({}, {"blk.0.attn_gate.weight": (np.ones(4, "float32"), "F32")}, "Unexpected tensors: blk.0.attn_gate"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((256, 84), "uint8"), "Q2_K")}, "type Q2_K"),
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


def tokenizer_of(small, folder, vocabulary):
    metadata, tensors = small
    settings = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    file = write(folder / "model.gguf", settings | vocabulary, tensors)
    return AutoTokenizer.from_pretrained(locate(file, tokenizer=True))


def test_a_real_byte_level_tokenizer(small, tmp_path):
    original = gguf_files.Tokenizer.from_file(str(locate(reference.REAL_MODEL, tokenizer=True) / "tokenizer.json"))
    ours = tokenizer_of(small, tmp_path, gguf_files.vocabulary_of(original))

    @given(TEXTS)
    def compare(text):
        marked = f"<|im_start|>{text}<|im_end|>"
        assert ours.encode(marked) == original.encode(marked).ids
        assert ours.decode(ours.encode(marked), skip_special_tokens=True) == original.decode(original.encode(text).ids)

    compare()


def test_sentencepiece_joins_the_best_neighbours_first(small, tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁ab": -4.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
    }
    ours = tokenizer_of(small, tmp_path, vocabulary)
    ids = ours.encode("abc abé")
    assert [tokens[index] for index in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    assert ours.decode(ids, skip_special_tokens=True) == "abc abé"
    assert ours.tokenize(" a</s>a") == ["▁", "▁a", "</s>", "▁a"]


def test_an_ordinary_token_that_pads_stays_ordinary(small, tmp_path):
    original = gguf_files.tokenizer()
    roles = {f"tokenizer.ggml.{role}_token_id": original.token_to_id("t") for role in ("padding", "unknown", "bos")}
    ours = tokenizer_of(small, tmp_path, gguf_files.vocabulary_of(original) | roles)
    assert ours.encode("the t") == original.encode("the t").ids
    assert ours.decode(ours.encode("the t"), skip_special_tokens=True) == "the t"


def test_qwen2_gets_its_own_splitting_and_no_new_token(tmp_path):
    metadata, tensors, _ = gguf_files.contents("qwen2", ["F16"], num_hidden_layers=1)
    with pytest.raises(CheckpointError, match="another model's tokenizer"):
        locate(write(tmp_path / "model.gguf", metadata, tensors), tokenizer=True)
    tokens = ["<end>", *metadata["tokenizer.ggml.tokens"][1:]]
    own = {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": tokens}
    folder = locate(write(tmp_path / "model.gguf", metadata | own, tensors), tokenizer=True)
    assert len(AutoTokenizer.from_pretrained(folder)) == len(tokens)


def test_the_template_and_the_stops_come_from_the_file(sound):
    folder = locate(sound, tokenizer=True)
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "<|im_start|>a<|im_end|><|im_start|>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_an_unknown_way_of_splitting_refuses_only_the_tokenizer(small, tmp_path):
    metadata, tensors = small
    file = write(tmp_path / "model.gguf", metadata | {"tokenizer.ggml.pre": "novel"}, tensors)
    assert Runner(file).generate([[1, 5]], 1)
    with pytest.raises(CheckpointError, match=r"pre-tokenizer novel.*--tokenizer"):
        locate(file, tokenizer=True)


def test_inspect(sound):
    report = run("inspect", sound, "--json")
    assert report["format"] == "gguf"
    assert set(report["bytes_by_dtype"]) == {"Q4_K", "float32"}
    assert report["per_rank"][0]["weight_bytes"] == sum(report["bytes_by_dtype"].values())
