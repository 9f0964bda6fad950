"""Ways to break a tiny checkpoint."""

import json

import torch
from safetensors.torch import save_file

from tests.support.models.checkpoints import edit_config, edit_tensors, shard

_UP = "model.layers.1.mlp.up_proj.weight"


def _lose_shard(folder):
    shard(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()


def _truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def _as_peft_adapter(folder):
    """The files of a LoRA adapter, and none of its base model's."""
    for path in list(folder.iterdir()):
        path.unlink()
    options = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(options | {"base_model_name_or_path": "./base"}))
    stem = f"base_model.model.{_UP.removesuffix('.weight')}"
    factors = {f"{stem}.lora_A.weight": torch.ones(2, 72), f"{stem}.lora_B.weight": torch.ones(100, 2)}
    save_file(factors, folder / "adapter_model.safetensors")


def bloat_config(folder):
    """Makes config.json 199 MB of valid JSON, in items that take gigabytes once they are parsed."""
    path = folder / "config.json"
    path.write_bytes(path.read_bytes().rstrip()[:-1] + b', "padding": [' + b"{}," * 66_333_000 + b"{}]}")


# Each fault, and what its error must say.
FAULTS = {
    "missing shard": (_lose_shard, "lacks model-00002-of-00002.safetensors"),
    "truncated file": (_truncate, "model.safetensors is truncated"),
    "missing tensor": (lambda f: edit_tensors(f, lambda t: t.pop(_UP)), f"Missing tensors: {_UP}"),
    "misshapen tensor": (
        lambda f: edit_tensors(f, lambda t: t.update({_UP: t[_UP].T.contiguous()})),
        f"{_UP} has shape [72, 100], expected [100, 72]",
    ),
    "extra layer": (lambda f: edit_config(f, num_hidden_layers=1), "Unexpected tensors: model.layers.1."),
    "unknown architecture": (
        lambda f: edit_config(f, architectures=["LlamaForCasualLM"]),
        "architecture LlamaForCasualLM. The nearest supported are LlamaForCausalLM",
    ),
    "unknown model type": (
        lambda f: edit_config(f, architectures=["NovelForCausalLM"], model_type="novel"),
        "does not support the architecture NovelForCausalLM",
    ),
    "architecture that only the host has": (
        lambda f: edit_config(f, architectures=["InternLM2ForCausalLM"]),
        "does not support the architecture InternLM2ForCausalLM",
    ),
    "encoder and decoder": (
        lambda f: edit_config(f, architectures=["T5ForConditionalGeneration"], model_type="t5"),
        "does not support the architecture T5ForConditionalGeneration",
    ),
    "PEFT adapter": (_as_peft_adapter, "holds a PEFT adapter, which ATOM would not apply. Merge it"),
    "weight format": (
        lambda f: edit_config(f, quantization_config={"quant_method": "awq", "bits": 3}),
        "does not support the weight format awq",
    ),
    "rope type": (
        lambda f: edit_config(f, rope_parameters={"rope_type": "spiral", "factor": 2.0, "rope_theta": 1e4}),
        "rope_type is 'spiral'",
    ),
    "activation": (lambda f: edit_config(f, hidden_act="gelu"), "hidden_act is 'gelu'"),
    "invalid JSON": (lambda f: (f / "config.json").write_text('{"architectures": ['), "config.json is not valid JSON"),
}
