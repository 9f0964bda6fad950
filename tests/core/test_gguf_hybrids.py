"""The families with a delta net, as llama.cpp's own converter writes them."""

import json

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.checkpoint.files import locate
from atom_core.speculation.records import Options
from tests.support.core.drafting import Host, assert_drafts_as_stated
from tests.support.core.gguf_damage import assert_loads_or_is_refused, damaged
from tests.support.core.logits import TOKENS, assert_logits, assert_near, without_choices
from tests.support.models import checkpoints, gguf_files, gguf_seeing, heads, reference
from tests.support.models.gguf_files import write

pytestmark = pytest.mark.usefixtures("own_cache")

FAMILIES = ["qwen3-next", "qwen3.5", "qwen3.5-moe", "kimi-linear", "kimi-k3"]
# As released, a value head is half of a K-quant's block wide.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "linear_num_value_heads": 6, "linear_value_head_dim": 128}


def _rename_dense_mlp(tensors):
    for name in [name for name in tensors if "layers.0.block_sparse_moe" in name]:
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)


def converted(convert, folder, root, *flags):
    if "kimi" in folder.name:  # under the released keys and names
        folder = checkpoints.copy(folder, root)
        keys = {"num_shared_experts": 1, "first_k_dense_replace": 1, "moe_renormalize": True}
        checkpoints.edit_config(folder, **keys, moe_router_activation_func="sigmoid")
        checkpoints.edit_tensors(folder, _rename_dense_mlp)
    if folder.name == "qwen3.5-moe":  # as released, it gives no size for a dense MLP
        folder = checkpoints.copy(folder, root / "released")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"].pop("intermediate_size", None)
        (folder / "config.json").write_text(json.dumps(config))
        flags = (*flags, "--no-mtp")
    return convert(folder, root / "model.gguf", *["--no-mtp"] * ("qwen" in folder.name), *flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, ()) for name in FAMILIES), *((name, ["--fuse-qkv"]) for name in ("qwen3.5-moe", "kimi-linear"))],
)
def test_each_family_matches_transformers(convert, tiny, tmp_path, name, flags):
    file = converted(convert, tiny(name), tmp_path, *flags)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tiny(name), TOKENS))


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5"])
def test_an_mtp_head_drafts(convert, tmp_path, name):
    pair = heads.WithHead(name)
    file = convert(pair.save(tmp_path / "saved"), tmp_path / "model.gguf")
    assert_drafts_as_stated(Host(locate(file), Options("mtp", 3)), pair)


def assert_as_its_dequantized_copy(file):
    metadata, tensors = gguf_files.contents_of(file)
    floats = {name: gguf.dequantize(data, gguf.GGMLQuantizationType[kind]) for name, (data, kind) in tensors.items()}
    copy = write(file.with_name("copy.gguf"), metadata, {name: (data, "F32") for name, data in floats.items()})
    expected = Runner(copy, torch.float32).logits(TOKENS)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)
    assert_near(Runner(file, torch.float16), expected)


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5"])
def test_the_converters_quantized_heads(convert, tmp_path, name):
    checkpoints.random_model(name, **WIDE, **without_choices(name)).save_pretrained(tmp_path / name)
    file = converted(convert, tmp_path / name, tmp_path, "--outtype", "q8_0")
    assert gguf_files.contents_of(file)[1]["blk.0.ssm_out.weight"][1] == "Q8_0"
    assert_as_its_dequantized_copy(file)


@pytest.mark.parametrize("kind", gguf_files.TYPES)
def test_reordered_heads_of_each_type(tmp_path, kind):
    """The tests write this file."""
    metadata, tensors = gguf_seeing.language_model(checkpoints.random_model("qwen3.5", **WIDE))
    for name, (data, _) in tensors.items():
        if name.split(".")[-2] in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"):
            tensors[name] = gguf_files.random_blocks(kind, *data.shape), kind
    assert_as_its_dequantized_copy(write(tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5", "kimi-k3"])
def test_a_damaged_file_loads_or_is_refused(convert, tiny, tmp_path, name):
    contents = gguf_files.contents_of(converted(convert, tiny(name), tmp_path))

    @given(st.data())
    def load(data):
        assert_loads_or_is_refused(write(tmp_path / "damaged.gguf", *data.draw(damaged(*contents))), tokenizer=False)

    load()
