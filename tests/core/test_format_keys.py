"""Each setting of a quantizer is honoured or refused, and what quantizers and transformers write is read."""

import json

import pytest
import torch
import transformers

from atom_core import CheckpointError, Runner
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.quantization_config import read_weight_format
from atom_core.verification import verify
from tests.support.core.formats import assert_matches_dequantized, changed_config
from tests.support.core.logits import TOKENS, assert_logits
from tests.support.models import reference
from tests.support.models.checkpoints import edit_config, edit_tensors
from tests.support.models.quantization import FORMATS, save_pair

_WEIGHTS = "config_groups.group_0.weights"


def redeclare(folder, **keys):
    edit_config(
        folder, quantization_config=json.loads((folder / "config.json").read_text())["quantization_config"] | keys
    )


@pytest.mark.parametrize("weight_format", FORMATS)
def test_an_unknown_setting_is_refused_unless_it_is_off(weight_format):
    with pytest.raises(CheckpointError, match="novel is 'on'"):
        read_weight_format(changed_config(weight_format, "novel", "on"))
    assert read_weight_format(changed_config(weight_format, "novel", None)).is_quantized


@pytest.mark.parametrize(
    ("weight_format", "path", "value"),
    [
        ("gptq symmetric", "pack_dtype", "int16"),
        ("gptq symmetric", "dynamic", {"+:.*": {"rotation": "hadamard"}}),
        ("awq", "desc_act", True),
        ("fp8 blocks", "scale_fmt", "log"),
        ("fp8 blocks", "use_mxfp8", True),
        ("modelopt nvfp4", "pre_quant_scale", True),
        ("modelopt nvfp4", "weight_scale_encoding", "csf"),
        ("modelopt nvfp4", "quantization", {"quant_algo": "NVFP4", "has_zero_point": True}),
        ("compressed int4", "moe_sparsity_config", {"method": "prune"}),
        ("compressed int4", "config_groups.group_0.novel", 1),
        ("compressed int4", f"{_WEIGHTS}.dynamic", True),
        ("compressed int4", f"{_WEIGHTS}.actorder", "novel"),
        ("quark mxfp4", "algo_config", [{"name": "svdquant"}]),
        ("quark mxfp4", "global_quant_config.bias", {"dtype": "int8"}),
        ("quark mxfp4", "global_quant_config.weight.ch_axis", 0),
        ("quark fp8 tensor", "global_quant_config.weight.symmetric", False),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused(weight_format, path, value):
    with pytest.raises(CheckpointError, match=f"{path.rpartition('.')[2]}|svdquant"):
        read_weight_format(changed_config(weight_format, path, value))


@pytest.mark.parametrize(
    ("method", "declare"),
    [
        ("gptq", lambda: transformers.GPTQConfig(bits=4, dataset="c4", model_seqlen=2048, meta={"quantizer": ["a"]})),
        ("awq", lambda: transformers.AwqConfig(modules_to_not_convert=["gate"])),
        ("fp8", lambda: transformers.FineGrainedFP8Config(scale_fmt="ue8m0", modules_to_convert=["embed_tokens"])),
        ("fbgemm_fp8", lambda: transformers.FbgemmFp8Config()),
        ("auto-round", lambda: transformers.AutoRoundConfig()),
        ("mxfp4", lambda: transformers.Mxfp4Config(["lm_head"])),
    ],
)
def test_every_key_that_transformers_writes_is_known(method, declare):
    section = json.loads(json.dumps(declare().to_dict()))
    assert read_weight_format(Config({"quantization_config": section})).name == method


@pytest.mark.parametrize(
    ("name", "weight_format", "was_run"),
    [
        ("llama", "compressed int4", False),
        ("llama", "compressed int4", True),
        ("llama", "compressed fp8 channel", True),
        ("gpt-oss", "mxfp4", False),
    ],
)
def test_a_quantized_model_that_transformers_saved_again(tmp_path, name, weight_format, was_run):
    quantized, dequantized = save_pair(name, weight_format, tmp_path)
    if "compressed" in weight_format:
        redeclare(quantized, quantization_status="compressed")
    model = transformers.AutoModelForCausalLM.from_pretrained(quantized)
    if was_run:
        model(torch.tensor([TOKENS[:2]]))
    model.save_pretrained(tmp_path / "again")
    assert_logits(Runner(tmp_path / "again", torch.float32).logits(TOKENS), reference.logits(dequantized, TOKENS))
    if was_run:
        assert verify.compare(str(tmp_path / "again"), tokens=8)["matches"]


@pytest.mark.parametrize(
    ("keys", "stored"),
    [({}, 8), ({}, 0), ({"checkpoint_format": "gptq_v2"}, 7), ({"sym": None}, 8)],
    ids=["as the second version", "never written", "as the first version", "not said to be symmetric"],
)
def test_a_symmetric_zero_point_is_the_middle_however_it_is_stored(tmp_path, keys, stored):
    quantized, dequantized = save_pair("llama", "gptq symmetric", tmp_path)
    redeclare(quantized, **keys)

    def store(tensors):
        for name in filter(lambda name: name.endswith("qzeros"), tensors):
            tensors[name].view(torch.uint8).fill_(0x11 * stored)

    edit_tensors(quantized, store)
    assert_matches_dequantized(quantized, dequantized)
    if not keys:
        assert verify.compare(str(quantized), tokens=8)["matches"]


def test_zero_points_that_contradict_the_config(tmp_path):
    quantized, dequantized = save_pair("llama", "gptq reordered", tmp_path)
    redeclare(quantized, sym=True)
    with pytest.raises(CheckpointError, match=r'zero points of .* differ.*"sym"'):
        Runner(quantized)
    redeclare(quantized, dynamic={"+:.*proj": {"sym": False}, "-:lm_head": {}})
    assert_matches_dequantized(quantized, dequantized)
