"""Omni's real MiniMax-H3 and Cosmos3 transformers, each in the least pipeline that holds one."""

import contextlib
import json
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn
from vllm_omni.diffusion.offloader.offload_plan import OffloadPlan

from benchmarks.omni_worker import worker

H3 = {
    "num_layers": 2,
    "token_refiner_num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "ffn_hidden_size": 48,
    "text_dim": 16,
    "timestep_input_dim": 16,
    "time_embed_hidden_size": 32,
    "time_embed_dim": 16,
    "adaln_out_features": 18 * 32,
    "final_adaln_out_features": 2 * 32,
    "rope_inv_freq_len": 2,
}
COSMOS = {
    "hidden_size": 32,
    "head_dim": 16,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "rope_scaling": {"mrope_section": [4, 2, 2]},
}
MAPPED = {"enable_distributed_layerwise_offload": True, "dlo_use_allgather": False, "pin_cpu_memory": False}
FILE = "transformer/diffusion_pytorch_model.safetensors"


class Holder(nn.Module):
    def __init__(self, *, od_config):
        from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

        super().__init__()
        self.weights_sources = [
            DiffusersPipelineLoader.ComponentSource(od_config.model, "transformer", None, "transformer.")
        ]
        self.transformer = self.build(od_config)


class H3Holder(Holder):
    _offload_plan = OffloadPlan(offload_submodules={"token_refiner": "blocks"})

    def build(self, od_config):
        from vllm_omni.diffusion.models.minimax_h3.minimax_h3_transformer import MiniMaxH3DiTModel

        return MiniMaxH3DiTModel(od_config)

    def load_weights(self, weights):
        loaded = self.transformer.load_weights((name.removeprefix("transformer."), weight) for name, weight in weights)
        return {f"transformer.{name}" for name in loaded}


def cosmos_pipeline():
    from vllm_omni.diffusion.models.cosmos3.pipeline_cosmos3 import Cosmos3OmniDiffusersPipeline

    return Cosmos3OmniDiffusersPipeline


class CosmosHolder(Holder):
    def build(self, od_config):
        from vllm_omni.diffusion.models.cosmos3.transformer_cosmos3 import Cosmos3VFMTransformer

        return Cosmos3VFMTransformer(od_config)

    @staticmethod
    def _remap_ckpt_key(key):
        return cosmos_pipeline()._remap_ckpt_key(key)

    def load_weights(self, weights):
        return cosmos_pipeline().load_weights(self, weights)


def start(folder, holder, config, load=True, **options):
    from vllm_omni.diffusion.registry import register_diffusion_model

    register_diffusion_model(holder.__name__, __name__, holder.__name__)
    return worker(load=load, transformer=config, model=str(folder), model_class_name=holder.__name__, **options)


def save(folder, holder, config):
    import diffusers

    with start(folder, holder, config, load=False) as started:
        if holder is H3Holder:
            shapes = build_h3(started).transformer.state_dict()
        else:
            shapes = diffusers.Cosmos3OmniTransformer(**config).bfloat16().state_dict()
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps(config))
    save_file({name: torch.randn(like.shape).to(like.dtype) for name, like in shapes.items()}, folder / FILE)


def build_h3(started):
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.bfloat16):
        return H3Holder(od_config=started.od_config)


@contextlib.contextmanager
def direct_mmaps():
    """Gives a function that lists the count of tensors in each direct mmap so far."""
    from atom_omni.direct_mmap import preflight

    message = "ATOM maps %d tensors straight from the checkpoint."
    with mock.patch.object(preflight.logger, "info") as log:
        yield lambda: [call.args[1] for call in log.call_args_list if call.args[0] == message]
