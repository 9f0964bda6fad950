"""What transformers saves from a supported model, as every fine-tune is saved, loads with the same result."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.errors import NoVisionEncoderError
from tests.support.models import checkpoints, images, quantization, reference
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY, edit_config, edit_tensors, prompt

TOKENS = prompt(30)
INDEX = "model.safetensors.index.json"


def assert_same(folder, model):
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(Runner(folder).logits(TOKENS), expected, atol=1e-4, rtol=0)


def planned(folder, **options):
    return plan_load(Backbone(**options).build(Config.read(folder), torch.float32), folder)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_model_that_was_loaded_and_saved_again(tiny, tmp_path, name):
    model = reference.load(tiny(name))
    model.save_pretrained(tmp_path)
    assert_same(tmp_path, model)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_base_model_with_tied_embeddings(tmp_path, name):
    model = checkpoints.random_model(name)
    model.get_output_embeddings().weight = model.get_input_embeddings().weight
    for part in {model.base_model, model.get_decoder()}:
        folder = tmp_path / type(part).__name__
        part.save_pretrained(folder)
        edit_config(folder, tie_word_embeddings=True)
        assert_same(folder, model)


def test_a_base_model_that_lost_its_output_layer(tmp_path):
    checkpoints.random_model("llama").base_model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"no output layer.*AutoModelForCausalLM"):
        Runner(tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_language_model_alone(tiny, tmp_path, name, original_names):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    model.save_pretrained(tmp_path, save_original_format=original_names)
    assert planned(tmp_path).model.vision_encoder is None
    assert_same(tmp_path, model)


@pytest.mark.parametrize("name", checkpoints.SEEING)
def test_a_model_that_lost_its_vision_encoder_loads_for_text(tiny, tmp_path, name):
    checkpoints.drop_vision_encoder(folder := checkpoints.copy(tiny(name), tmp_path))
    assert_same(folder, reference.load(tiny(name)))
    with pytest.raises(NoVisionEncoderError):
        planned(folder)


@pytest.mark.parametrize("name", checkpoints.SEEING)
def test_a_vision_encoder_under_transformers_own_names(tiny, tmp_path, name):
    checkpoints.random_model(name).save_pretrained(tmp_path, save_original_format=False)
    embeddings = []
    for folder in (tiny(name), tmp_path):
        (plan := planned(folder)).bind(torch.device("cpu"))
        embeddings.append(images.embeddings_of(plan.model.vision_encoder))
    torch.testing.assert_close(*embeddings)


def test_a_model_that_lost_its_draft_head(tiny):
    with pytest.raises(CheckpointError, match=r"stores no MTP head.*without speculation"):
        planned(tiny("deepseek-v3"), speculation="head")


@pytest.mark.parametrize("overlay", ["a-overlay.safetensors", "z-overlay.safetensors"])
def test_the_index_decides_between_two_copies(tmp_path, overlay):
    model = checkpoints.random_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file({name: model.get_parameter(name).data.mul_(2)}, tmp_path / overlay)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"][name] = overlay
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_same(tmp_path, model)

    (tmp_path / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"{name} is stored twice.*Move the outdated"):
        Runner(tmp_path)


def test_shards_with_no_index_beside_mistrals_own_copy(tmp_path):
    model = checkpoints.random_model("mistral")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / INDEX).unlink()
    save_file({"output.weight": torch.ones(3)}, tmp_path / "consolidated.safetensors")
    assert_same(tmp_path, model)


def test_a_side_file_that_quantizes_only_the_cache(tiny, tmp_path):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    declared = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    assert_same(folder, reference.load(tiny("llama")))


def test_a_quantized_norm_is_refused_as_that(tmp_path):
    folder, _ = quantization.save_pair("qwen3-moe", "compressed int4", tmp_path)
    name = "model.norm.weight"
    edit_tensors(folder, lambda tensors: tensors.update({f"{name}_packed": tensors.pop(name).int()}))
    with pytest.raises(CheckpointError, match=f"{name} is quantized"):
        Runner(folder)


def test_the_tensors_of_a_later_deepseek_v4_head_are_skipped(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v4"), tmp_path)
    parts = ("main_proj.weight", "markov_head.markov_w1.weight", "confidence_head.proj.weight")
    edit_tensors(folder, lambda tensors: tensors.update({f"mtp.{i}.{parts[i]}": torch.ones(2) for i in range(3)}))
    assert_same(folder, reference.load(tiny("deepseek-v4")))
