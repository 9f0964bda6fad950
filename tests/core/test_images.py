"""Prompts with two images, as each family's own processor makes them, against transformers."""

import itertools
import json

import pytest
import torch
from transformers import AutoProcessor

from atom_core import CheckpointError
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate, mmproj_of
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.forward import forward
from atom_core.decoding.request import Image, Request, Work
from atom_core.hosting.images import grids_in
from atom_core.kernels.encodings import Encoding
from atom_core.layers.vision.encoder import token_positions
from atom_core.runtime.images import ImageGeometry
from atom_core.standalone.pages import PagePool
from tests.support.core.logits import assert_logits
from tests.support.models import checkpoints, gguf_files, gguf_seeing, images, reference
from tests.support.models.checkpoints import IMAGE, WITH_PROCESSOR

PAGE_SIZE = 8
NUM_PAGES = 80
DRAFTS = [5, 6, 7]


def load(folder, dtype=torch.float32):
    model = Backbone().build(Config.read(folder), dtype)
    plan_load(model, folder).bind(torch.device("cpu"))
    return model


def runs_of_images(ids):
    runs = (list(run) for is_image, run in itertools.groupby(range(len(ids)), lambda i: ids[i] == IMAGE) if is_image)
    return [range(run[0], run[-1] + 1) for run in runs]


class Prompt:
    """It ends in as many tokens as `DRAFTS` has, which stand for an answer."""

    def __init__(self, model, inputs):
        self.model = model
        self.pool = PagePool(model, 2 * NUM_PAGES, PAGE_SIZE)
        self.ids = inputs["input_ids"][0].tolist() + DRAFTS
        self.spans = runs_of_images(self.ids)
        self.inputs = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        if "mm_token_type_ids" in inputs:
            self.inputs["mm_token_type_ids"] = (torch.tensor([self.ids]) == IMAGE).long()
        pixels = inputs["pixel_values"]
        self.embeddings = torch.cat(model.vision_encoder(pixels[0] if pixels.ndim == 5 else pixels, grids_in(inputs)))

    def expected(self, folder, dtype=torch.float32):
        return reference.load(folder, dtype)(torch.tensor([self.ids]), **self.inputs).logits[0].float()

    def request(self, pages=range(NUM_PAGES), num_computed=0):
        length = len(self.ids) - len(DRAFTS)
        pictures = [Image(self.spans, self.embeddings)]
        request = Request(self.ids, length, len(self.ids) + 1, [pages], num_computed, images=pictures)
        if self.model.position_axes:
            placed = zip((span.start for span in self.spans), grids_in(self.inputs).tolist(), strict=True)
            request.prompt_positions = token_positions(length, list(placed), merge=2)
            request.position_shift = int(request.prompt_positions.max()) + 1 - length
        return request

    def logits(self, request, num_tokens, drafts=()):
        hidden = forward(self.model, self.pool.groups, [Work(request, num_tokens, drafts)]).hidden
        request.num_computed += num_tokens
        return self.model.logits(hidden)

    def whole(self):
        return self.logits(self.request(), len(self.ids))

    def in_chunks(self, size):
        """As hosts do, it keeps an image whole if its tokens see one another."""
        ends = [*range(size, len(self.ids), size), len(self.ids)]
        if self.model.images_see_ahead:
            ends = [end for end in ends if not any(end in span[1:] for span in self.spans)]
        request = self.request()
        return torch.cat([self.logits(request, end - request.num_computed) for end in ends])


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def prompt_for(name, folder, dtype=torch.float32):
    return Prompt(load(folder, dtype), images.processed(images.processor(name), images.PICTURES))


@pytest.mark.parametrize("name", WITH_PROCESSOR)
def test_whole_in_chunks_after_a_prefix_hit_and_with_drafts(tiny, name):
    prompt = prompt_for(name, tiny(name))
    whole = prompt.whole()
    assert_logits(whole, prompt.expected(tiny(name)))
    for size in (13, 1):
        assert prompt.in_chunks(size).equal(whole)

    assert prompt.spans[0].start < PAGE_SIZE < prompt.spans[-1].start
    hit = prompt.request([0, *range(NUM_PAGES, 2 * NUM_PAGES)], num_computed=PAGE_SIZE)
    length = hit.num_prompt_tokens
    assert prompt.logits(hit, length - PAGE_SIZE).equal(whole[PAGE_SIZE:length])
    assert prompt.logits(hit, len(DRAFTS), DRAFTS[1:]).equal(whole[length:])


@pytest.mark.parametrize("name", WITH_PROCESSOR)
def test_quantizing_on_load_leaves_a_vision_encoder_8_bits(tiny, name, monkeypatch):
    exact = prompt_for(name, tiny(name)).embeddings
    monkeypatch.setenv("ATOM_QUANTIZE", "int4")
    prompt = prompt_for(name, tiny(name), torch.bfloat16)
    encoder = prompt.model.vision_encoder
    assert [matrix.encoding for matrix in encoder.blocks[0].mlp.down.matrices] == [Encoding.OFFSET_INT8]
    assert [matrix.encoding for matrix in encoder.patches.matrices] == [Encoding.PLAIN]
    assert (prompt.embeddings - exact).norm() < 0.05 * exact.norm()  # 4 bits would cost a tenth in one matmul


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "gemma4-moe-with-vision"])
def test_on_the_reference_kernels(tiny, monkeypatch, name):
    monkeypatch.setenv("ATOM_KERNELS", "reference")
    prompt = prompt_for(name, tiny(name))
    assert_logits(prompt.whole(), prompt.expected(tiny(name)))


@pytest.mark.parametrize("name", [name for name in WITH_PROCESSOR if "moe" not in name])
def test_bfloat16_errs_no_more_than_transformers(tiny, name):
    prompt = prompt_for(name, tiny(name), torch.bfloat16)
    exact = prompt.expected(tiny(name))
    assert 0 < (prompt.whole() - exact).norm() <= (prompt.expected(tiny(name), torch.bfloat16) - exact).norm()


def test_smolvlm2_is_the_same_model(tiny, tmp_path):
    folder = checkpoints.copy(tiny("smolvlm"), tmp_path)
    vision = json.loads((folder / "config.json").read_text())["vision_config"] | {"model_type": "smolvlm_vision"}
    names = {"architectures": ["SmolVLMForConditionalGeneration"], "model_type": "smolvlm"}
    checkpoints.edit_config(folder, vision_config=vision, **names)
    prompt = prompt_for("smolvlm", folder)
    assert_logits(prompt.whole(), prompt.expected(folder))


def test_qwen2_vl_as_released(tiny, tmp_path):
    """Its language model has no section of its own, and its RoPE is of the type mrope."""
    folder = checkpoints.copy(tiny("qwen2-vl"), tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | {"model_type": "qwen2_vl", "rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    checkpoints.edit_config(folder, ["text_config"], **flat)
    prompt = prompt_for("qwen2-vl", folder)
    assert_logits(prompt.whole(), prompt.expected(tiny("qwen2-vl")))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("smolvlm", "scale_factor", 2),
        ("mistral3-with-vision", "vision_feature_layer", -2),
        ("mistral3-with-vision", "projector_hidden_act", "relu"),
    ],
)
def test_a_projector_that_atom_lacks_is_refused(tiny, name, key, value):
    with pytest.raises(CheckpointError, match=key):
        Backbone().build(Config.read(tiny(name)).with_values({key: value}), torch.float32)


@pytest.mark.parametrize("name", ["mistral3-with-vision", "gemma4-moe-with-vision"])
def test_a_model_that_embeds_has_no_vision_encoder(tiny, name):
    model = Backbone(pools=True).build(Config.read(tiny(name)), torch.float32)
    plan_load(model, tiny(name))
    assert model.vision_encoder is None


def test_pixels_that_an_encoder_does_not_take():
    whole = ImageGeometry(48, (2, 2), "whole", (3, 4, 4))
    assert whole.num_tokens(torch.zeros(3, 16, 24), None) == 6
    for shape in ((3, 12, 24), (1, 16, 24), (3, 0, 8), (16, 24)):
        assert whole.num_tokens(torch.zeros(shape), None) is None

    padded = ImageGeometry(48, (2, 2), "padded", longest_side=4)
    places = torch.tensor([[column, row] for row in range(2) for column in range(4)] + [[-1, -1]] * 2)
    pixels = torch.zeros(10, 48)
    assert padded.num_tokens(pixels, places) == 2
    for wrong in (
        None,
        places.flip(0),
        places.flip(1),
        places[:9],
        places.float(),
        places.clamp(min=0),
        places * 0 - 1,
    ):
        assert padded.num_tokens(pixels, wrong) is None
    assert padded._replace(longest_side=3).num_tokens(pixels, places) is None
    assert padded._replace(merge=(4, 4)).num_tokens(pixels, places) is None


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("name", WITH_PROCESSOR)
def test_the_converters_files_with_the_processor_that_they_describe(convert, tiny, tmp_path, name):
    folder = locate(gguf_seeing.converted(convert, tiny(name), tmp_path), tokenizer=True)
    inputs = images.processed(AutoProcessor.from_pretrained(folder), images.PICTURES)
    original = images.processor(name)
    if "gemma4" in name:  # no file holds it
        original.image_processor.max_soft_tokens = 280
    torch.testing.assert_close(inputs, images.processed(original, images.PICTURES))
    prompt = Prompt(load(folder), inputs)
    assert_logits(prompt.whole(), prompt.expected(tmp_path / "checkpoint"))


@pytest.mark.usefixtures("own_cache")
def test_mistral_small_in_a_llama_file_and_pixtral_without_a_merger(convert, tmp_path):
    name = "mistral3-with-vision"
    plain_rope = {"rope_type": "default", "rope_theta": 500.0}
    model = checkpoints.random_model(name, model_type="mistral", rope_parameters=plain_rope, sliding_window=None)
    model.save_pretrained(tmp_path / name)
    file = gguf_seeing.converted(convert, tmp_path / name, tmp_path)
    metadata, tensors = gguf_files.contents_of(file)
    as_llama = {key.replace("mistral3.", "llama."): value for key, value in metadata.items()}
    gguf_files.write(file, as_llama | {"general.architecture": "llama"}, tensors)
    prompt = prompt_for(name, locate(file, tokenizer=True))
    assert_logits(prompt.whole(), prompt.expected(tmp_path / "checkpoint"))

    metadata, tensors = gguf_files.contents_of(tmp_path / "mmproj.gguf")
    del tensors["mm.patch_merger.weight"]
    gguf_files.write(tmp_path / "mmproj.gguf", metadata, tensors)
    assert mmproj_of(locate(file, tokenizer=True)) is None
