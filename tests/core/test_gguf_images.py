"""Qwen3.5's reordered heads, and the vision encoder in an mmproj file. With `convert`, llama.cpp writes the files."""

import json

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate, mmproj_of
from atom_core.checkpoint.plan import plan_load
from tests.support.core.gguf_damage import assert_loads_or_is_refused, damaged, loaded
from tests.support.core.logits import TOKENS, assert_logits
from tests.support.models import checkpoints, gguf_files, gguf_seeing, images, reference
from tests.support.models.gguf_files import write
from tests.support.models.images import embeddings_of

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def model():
    return checkpoints.random_model("qwen3.5")


def assert_sees_as(file, folder):
    """The safetensors checkpoint's encoder is held to transformers' in the tests of the models."""
    original = Backbone().build(Config.read(folder), torch.float32)
    plan_load(original, folder).bind(torch.device("cpu"))
    actual = embeddings_of(loaded(file).vision_encoder)
    torch.testing.assert_close(actual, embeddings_of(original.vision_encoder), atol=1e-4, rtol=0)


def chosen(file):
    mmproj = mmproj_of(locate(file, tokenizer=True))
    return mmproj and mmproj.name


def test_text_and_images(tiny, tmp_path):
    file = gguf_seeing.save(tmp_path)
    assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tiny("qwen3.5"), TOKENS))
    assert_sees_as(file, tiny("qwen3.5"))


def test_the_processor_is_the_original_one(tiny, tmp_path):
    folders = (locate(gguf_seeing.save(tmp_path), tokenizer=True), images.save(tiny("qwen3.5"), tmp_path))
    prompt = {"text": "[3]<|vision_start|><|image_pad|><|vision_end|>", "images": images.picture(13, 30)}
    ours, original = (AutoProcessor.from_pretrained(one)(**prompt, return_tensors="pt").data for one in folders)
    torch.testing.assert_close(ours, original)


def test_an_mmproj_that_comes_and_goes(model, tmp_path):
    file = write(tmp_path / "model.gguf", *gguf_seeing.language_model(model))
    assert loaded(file).vision_encoder is None
    mmproj = write(tmp_path / "model.mmproj-f32.gguf", *gguf_seeing.mmproj(model))
    assert loaded(file).vision_encoder
    mmproj.unlink()
    assert loaded(file).vision_encoder is None


def test_the_parts_of_a_model_have_their_mmproj_above_them(model, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    file = write(tmp_path / "Q8_0" / "model.gguf", *gguf_seeing.language_model(model), split_max_tensors=30)
    write(tmp_path / "mmproj.gguf", *gguf_seeing.mmproj(model))
    assert chosen(file) == "mmproj.gguf"


def test_which_of_several_is_chosen(model, tmp_path, caplog):
    def add(name, origin, kind):
        metadata, tensors = gguf_seeing.mmproj(model)
        matrix, _ = tensors["v.blk.0.attn_out.weight"]
        tensors["v.blk.0.attn_out.weight"] = gguf.quantize(matrix, gguf.GGMLQuantizationType[kind]), kind
        write(tmp_path / name, metadata | {"general.name": origin}, tensors)

    file = write(tmp_path / "model.gguf", *gguf_seeing.language_model(model))
    add("mmproj-a.gguf", "Its base", "BF16")
    assert chosen(file) == "mmproj-a.gguf"
    assert "converted from 'Its base' and not from 'Tiny'" in caplog.text
    add("mmproj-b.gguf", "Another", "BF16")
    with pytest.raises(CheckpointError, match=r"several vision encoders.*mmproj-a.*mmproj-b.*folder of its own"):
        chosen(file)
    for name, kind in (("mmproj-c.gguf", "F32"), ("mmproj-d.gguf", "F16"), ("mmproj-e.gguf", "BF16")):
        add(name, "Tiny", kind)
        assert chosen(file) == name


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clip.projector_type": "gemma3"}, "projector of mmproj.gguf is gemma3"),
        ({"clip.vision.projection_dim": 80}, "width of mmproj.gguf is 80, and the model's is 72"),
        ({"clip.vision.is_deepstack_layers": [True, False]}, "deepstack layers of mmproj.gguf is 1"),
        ({"general.alignment": 0.5}, "mmproj.gguf is corrupt"),
    ],
)
def test_one_that_does_not_fit_is_named_and_left_out(model, tmp_path, caplog, keys, message):
    metadata, tensors = gguf_seeing.mmproj(model)
    write(tmp_path / "mmproj.gguf", metadata | keys, tensors)
    assert chosen(write(tmp_path / "model.gguf", *gguf_seeing.language_model(model))) is None
    assert "for text alone" in caplog.text
    assert message in caplog.text


def test_a_setting_that_is_not_honoured_is_refused(model, tmp_path):
    metadata, tensors = gguf_seeing.mmproj(model)
    write(tmp_path / "mmproj.gguf", metadata | {"clip.vision.window_size": 4}, tensors)
    with pytest.raises(CheckpointError, match=r"window_size = 4.*move the mmproj"):
        chosen(write(tmp_path / "model.gguf", *gguf_seeing.language_model(model)))


def assert_damage_is_harmless(file, target):
    contents = gguf_files.contents_of(target)

    @given(st.data())
    def load(data):
        target.unlink()
        write(target, *data.draw(damaged(*contents)))
        assert_loads_or_is_refused(file)

    load()


@pytest.mark.parametrize("target", ["model.gguf", "mmproj-F32.gguf"])
def test_a_damaged_file_loads_or_is_refused(tmp_path, target):
    assert_damage_is_harmless(gguf_seeing.save(tmp_path), tmp_path / target)


@pytest.mark.parametrize("name", gguf_seeing.FAMILIES)
def test_the_converters_files(convert, tiny, tmp_path, name):
    file = gguf_seeing.converted(convert, tiny(name), tmp_path)
    if "gemma" not in name:  # no file holds the tiny one's scale of scores
        assert_logits(Runner(file, torch.float32).logits(TOKENS), reference.logits(tiny(name), TOKENS))
    assert_sees_as(file, tmp_path / "checkpoint")


def test_the_converters_quantized_mmproj(convert, tiny, tmp_path):
    file = gguf_seeing.converted(convert, tiny("qwen3.5"), tmp_path, "--outtype", "q8_0")
    metadata, tensors = gguf_files.contents_of(tmp_path / "mmproj.gguf")
    assert tensors["mm.0.weight"][1] == "Q8_0"
    quantized = embeddings_of(loaded(file).vision_encoder)
    floats = {name: gguf.dequantize(data, gguf.GGMLQuantizationType[kind]) for name, (data, kind) in tensors.items()}
    rounded = {name: data.astype("float16") if tensors[name][1] == "Q8_0" else data for name, data in floats.items()}
    write(tmp_path / "mmproj.gguf", metadata, {name: (data.astype("float32"), "F32") for name, data in rounded.items()})
    torch.testing.assert_close(quantized, embeddings_of(loaded(file).vision_encoder), atol=1e-4, rtol=0)


def test_an_early_gemma_3(convert, tiny, tmp_path):
    """Its vocabulary ends before the image token, and its encoder's MLPs have their two names swapped."""
    file = gguf_seeing.converted(convert, tiny("gemma3-with-vision"), tmp_path)
    metadata, tensors = gguf_files.contents_of(file)
    metadata["tokenizer.ggml.tokens"][checkpoints.IMAGE] = "<another>"
    write(file, metadata, tensors)
    metadata, tensors = gguf_files.contents_of(tmp_path / "mmproj.gguf")
    swapped = {
        name.replace("_up", "_X").replace("_down", "_up").replace("_X", "_down"): one for name, one in tensors.items()
    }
    write(tmp_path / "mmproj.gguf", metadata, swapped)
    assert_sees_as(file, tmp_path / "checkpoint")
    folder = locate(file, tokenizer=True)
    ids = AutoProcessor.from_pretrained(folder)(text="<start_of_image>", images=images.PICTURES[0]).input_ids[0]
    spare = json.loads((folder / "config.json").read_text())["image_token_index"]
    assert (spare, list(ids).count(spare)) == (checkpoints.VIDEO, checkpoints.GEMMA_IMAGE_TOKENS)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3-with-vision"])
def test_the_converters_mmproj_with_damage(convert, tiny, tmp_path, name):
    assert_damage_is_harmless(gguf_seeing.converted(convert, tiny(name), tmp_path), tmp_path / "mmproj.gguf")
