"""Mapped, FP8 and GGUF weights and LoRAs, in omni's own pipelines and in its diffusers back end."""

import contextlib
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from safetensors.torch import save_file

from atom_core.errors import CheckpointError
from benchmarks.diffusion_models import flux2_as_released
from tests.support.omni import files
from tests.support.omni.pipelines import PROMPT, levels_apart

SETTINGS = {"height": 64, "width": 64, "num_inference_steps": 2, "guidance_scale": 1.0}
DENOISERS = {"klein": "transformer", "sd1.5": "unet"}


@pytest.fixture
def copy_of(pipeline, tmp_path):
    return lambda name: shutil.copytree(pipeline(name), tmp_path / name)


@contextlib.contextmanager
def serving(folder, **options):
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    def draw(**sampling):
        params = OmniDiffusionSamplingParams(seed=5, **SETTINGS, **sampling)
        return omni.generate(PROMPT, params, use_tqdm=False)[0].images[0]

    with contextlib.closing(Omni(model=str(folder), **{"dtype": "float32"} | options)) as omni:
        yield draw


def drawn_by(reference):
    return reference(prompt=PROMPT, **SETTINGS, generator=torch.Generator().manual_seed(5)).images[0]


def with_weights(folder, network, tensors):
    reference = diffusers.DiffusionPipeline.from_pretrained(folder)
    getattr(reference, network).load_state_dict(tensors)
    return reference


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("klein", {}),
        pytest.param("klein", {"declare": True}, marks=pytest.mark.slow),
        pytest.param("sd1.5", {"scale_name": "scale_weight"}, marks=pytest.mark.slow),
    ],
)
def test_fp8_weights_keep_their_scales(pipeline, copy_of, name, form):
    folder = copy_of(name)
    values = files.to_fp8(folder / DENOISERS[name] / files.WEIGHTS, **form)
    with serving(folder) as draw:
        assert levels_apart(draw(), drawn_by(with_weights(pipeline(name), DENOISERS[name], values))) <= 1


def test_a_gguf_transformer_under_its_authors_names(pipeline, copy_of):
    folder = copy_of("klein")
    (folder / "transformer" / files.WEIGHTS).unlink()
    values = files.write_gguf(folder / "transformer" / "klein-Q4_0.gguf", flux2_as_released(32, 96, 16, 16))
    reference = with_weights(
        pipeline("klein"), "transformer", convert_flux2_transformer_checkpoint_to_diffusers(values)
    )
    with serving(folder) as draw:
        assert levels_apart(draw(), drawn_by(reference)) <= 1


def test_scales_that_a_library_would_drop_stop_the_start(copy_of):
    folder = copy_of("klein")
    files.to_fp8(folder / "text_encoder" / "model.safetensors")
    with pytest.raises(Exception, match=r"text_encoder/model\.safetensors has scales"), serving(folder):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b.weight": torch.ones(4, 32).to(torch.float8_e4m3fn)}, "Missing tensors: b.weight_scale"),
        ({"b.weight": torch.ones(4, 32), "b.weight_scale": torch.ones(())}, "not be applied: b.weight_scale"),
        ({"a.pre_quant_scale": torch.ones(32)}, "not be applied: a.pre_quant_scale"),
        ({"a.weight_scale": torch.ones(3)}, "Misshapen"),
        ({"a.weight": torch.ones(4, 32).to(torch.float8_e5m2)}, "wrong type"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(tmp_path, change, message):
    from atom_omni.weights.files import read_scaled

    sound = {"a.weight": torch.ones(4, 32).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(())}
    save_file(sound | change, tmp_path / files.WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        list(read_scaled([tmp_path / files.WEIGHTS]))


def test_only_pages_that_their_file_still_holds_are_given_back(tmp_path):
    from safetensors.torch import load_file

    from atom_omni import memory

    save_file({"changed": torch.ones(1 << 16), "read": torch.ones(1 << 16)}, tmp_path / "weights")
    tensors = load_file(tmp_path / "weights") | {"anonymous": torch.from_numpy(torch.ones(1 << 16).numpy().copy())}
    tensors["changed"].add_(1)
    for tensor in tensors.values():
        assert memory.is_borrowed(tensor)
        memory.give_back(tensor)
    assert {name: tensor.unique().item() for name, tensor in tensors.items()} == {
        "changed": 2,
        "read": 1,
        "anonymous": 1,
    }


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("klein", ["to_q", "to_v", "add_k_proj", "to_out.0", "to_qkv_mlp_proj", "linear_in", "x_embedder"]),
        pytest.param("sd1.5", ["to_q", "to_v", "conv1", "proj_in"], marks=pytest.mark.slow),
    ],
)
def test_a_lora_as_diffusers_saves_it(pipeline, tmp_path, name, targets):
    from vllm_omni.lora.request import LoRARequest

    reference = diffusers.DiffusionPipeline.from_pretrained(pipeline(name))
    plain = drawn_by(reference)
    torch.manual_seed(0)
    saved = {}
    adapted = {DENOISERS[name]: targets} | ({"text_encoder": ["q_proj", "fc2"]} if name == "sd1.5" else {})
    for network, modules in adapted.items():
        config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=modules, init_lora_weights=False)
        getattr(reference, network).add_adapter(config)
        saved[f"{network}_lora_layers"] = peft.get_peft_model_state_dict(getattr(reference, network))
        saved[f"{network}_lora_adapter_metadata"] = config.to_dict()
    reference.save_lora_weights(tmp_path, **saved)
    full = drawn_by(reference)
    reference.set_adapters("default", 0.5)
    half = drawn_by(reference)
    assert min(levels_apart(half, plain), levels_apart(half, full)) > 5

    request = LoRARequest("style", 1, str(tmp_path))
    with serving(pipeline(name)) as draw:
        assert str(pipeline(name) / DENOISERS[name] / files.WEIGHTS) in Path("/proc/self/maps").read_text()
        assert levels_apart(draw(lora_request=request, lora_scale=1.0), full) <= 1
        assert levels_apart(draw(), plain) <= 1
        assert levels_apart(draw(lora_request=request, lora_scale=0.5), half) <= 1

        absent = {f"{DENOISERS[name]}.absent.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
        save_file(absent, tmp_path / "other.safetensors")
        with pytest.raises(Exception, match=r"cannot apply the LoRA .* changes \w+\.absent"):
            draw(lora_request=LoRARequest("other", 2, str(tmp_path / "other.safetensors")), lora_scale=1.0)
