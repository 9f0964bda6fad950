"""What the adapter does with ATOM_GPU=1. Where there is no GPU, vLLM runs on ATOM's CPU platform."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from atom_core.hosting.source import Source
from tests.support.models import checkpoints, quantization, reference
from tests.support.models.checkpoints import prompt
from tests.support.processes import run_python


@pytest.mark.slow
def test_an_engine_on_the_triton_kernels(tiny):
    prompts = [prompt(20), prompt(1)]
    expected = reference.greedy(tiny("gpt-oss"), prompts, 3)
    script = f"""
import torch
from tests.support.vllm.engines import engine, generate, tokens_of

with engine({str(tiny("gpt-oss"))!r}, skip_tokenizer_init=True, max_num_batched_tokens=18, max_num_seqs=2) as llm:
    assert "triton" in llm.apply_model(lambda model: model.core.kernels.describe())[0]
    assert tokens_of(generate(llm, {prompts}, temperature=0, max_tokens=3)) == {expected}
"""
    run_python(script, ATOM_GPU="1", ATOM_KERNELS="triton", TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


@pytest.mark.parametrize(
    ("model_impl", "stored", "taken"),
    [
        ("auto", {}, True),
        ("transformers", {}, False),
        ("auto", {"architectures": ["GemmaForCausalLM"]}, False),
        ("auto", {"quantization_config": {"quant_method": "awq"}}, False),
    ],
)
def test_what_atom_lacks_stays_with_the_host(tiny, tmp_path, model_impl, stored, taken):
    from vllm import EngineArgs
    from vllm.config import CUDAGraphMode

    from atom_vllm import gpu

    folder = checkpoints.copy(tiny("llama"), tmp_path)
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    config.load_config.load_format = "auto"
    config.compilation_config.cudagraph_mode = None
    config.model_config.model_impl = model_impl
    # ATOM's CPU platform would have refused these above, so the file changes now and is read again as on a GPU.
    checkpoints.edit_config(folder, **stored)
    Source(str(folder)).note_config(lambda: config.model_config.hf_config)
    gpu.take_over(config)
    outcome = config.load_config.load_format, config.compilation_config.cudagraph_mode
    assert outcome == (("atom", CUDAGraphMode.FULL) if taken else ("auto", None))


def test_vllms_renaming_of_a_format_is_not_taken_for_the_users(tmp_path):
    from transformers import AutoConfig
    from vllm import EngineArgs
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from atom_vllm import gpu

    folder, _ = quantization.save_pair("gpt-oss", "mxfp4", tmp_path)
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    config.load_config.load_format = "auto"
    hf_config = Source(str(folder)).note_config(lambda: AutoConfig.from_pretrained(folder))
    config.model_config.hf_config = config.model_config.hf_text_config = hf_config
    MODELS_CONFIG_MAP["GptOssForCausalLM"].verify_and_update_model_config(config.model_config)
    assert hf_config.quantization_config["quant_method"] == "gpt_oss_mxfp4"
    gpu.take_over(config)
    assert config.load_config.load_format == "atom"


def test_the_mask_of_images_may_be_on_another_device_than_the_tokens():
    from torch._subclasses.fake_tensor import FakeTensorMode

    from atom_vllm.translation.model import VisionModel

    core = SimpleNamespace(
        embed=lambda ids: torch.empty(len(ids), 8, device=ids.device), split_embeddings=lambda rows: (rows, None)
    )
    with FakeTensorMode():
        token_ids = torch.zeros(5, dtype=torch.int64, device="meta")
        image = torch.empty(2, 8, device="meta")
        mask = torch.zeros(5, dtype=torch.bool)
        embedded = VisionModel.embed_input_ids(SimpleNamespace(core=core), token_ids, [image], is_multimodal=mask)
    assert embedded.shape == (5, 8)


@pytest.mark.every_version
def test_the_fused_all_reduce_is_called_as_vllm_and_flashinfer_define_it():
    """Their own functions, with only the bodies left out."""
    from flashinfer import comm
    from vllm.distributed.device_communicators import flashinfer_all_reduce

    from atom_core.parallel.groups import Group
    from atom_vllm.translation import host_kernels

    assert flashinfer_all_reduce.fi_ar_available
    workspace = mock.create_autospec(comm.TRTLLMAllReduceFusionWorkspace, instance=True)
    out, x, residual = torch.empty(3, 4, 16)
    with (
        mock.patch.object(flashinfer_all_reduce, "get_fi_ar_workspace", autospec=True, return_value=workspace),
        mock.patch.object(comm, "allreduce_fusion", autospec=True) as fusion,
    ):
        for most_bytes in (x.nbytes - 1, x.nbytes):
            ran = host_kernels._sum_and_norm(
                flashinfer_all_reduce, Group(0, 2), most_bytes, out, x, x[0], 1e-6, residual
            )
            assert ran == fusion.called == (most_bytes == x.nbytes)


@pytest.mark.parametrize("wanted", [False, True])
def test_a_host_on_a_gpu_is_patched_only_when_asked(wanted):
    """vLLM's own base platform stands in for one with a GPU."""
    script = f"""
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum

class Gpu(Platform):
    _enum, device_type, dispatch_key, simple_compile_backend = PlatformEnum.OOT, "cpu", "CPU", "eager"

vllm.platforms.current_platform = Gpu()
import vllm.config.model, vllm.model_executor.model_loader
from vllm import ModelRegistry
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.v1.engine.input_processor import InputProcessor
from atom_vllm import plugin

Gpu.is_cuda_alike = lambda self: True
plugin.register()
patched = vllm.config.model.get_config, Gpu.apply_config_platform_defaults, GroupCoordinator.graph_capture
patched += vllm.LLM._run_engine, InputProcessor.process_inputs
assert [hasattr(function, "atom_wrappers") for function in patched] == [{wanted}] * 5
assert ModelRegistry.models["LlamaForCausalLM"].module_name.startswith("vllm.")
"""
    run_python(script, ATOM_GPU=str(int(wanted)))
