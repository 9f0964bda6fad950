"""LoRA adapters that PEFT writes, and the base model with each merged in."""

import copy
import re
from pathlib import Path
from typing import NamedTuple

import peft
import torch

from tests.support.models import reference

_TOWERS = "vis(ion|ual)|audio|projector"
SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
BOTH_ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = {
    "plain": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "varied": {
        "r": 6,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": "all-linear",
        "rank_pattern": {"down_proj": 17, "layers.1.self_attn.k_proj": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 7, "up_proj": 5},
    },
}


class Saved(NamedTuple):
    adapter: Path
    merged: Path


class Trained(NamedTuple):
    adapter: Path
    model: peft.PeftModel

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(input_ids=torch.tensor([token_ids])).logits[0]


@torch.inference_mode(False)
def train(base, folder, kind="plain", seed=0, *, vocab_size=None, frozen=_TOWERS, saves_tables="auto", **options):
    """`base` is the folder of an unquantized model. Names that match `frozen` get no gradient."""
    torch.manual_seed(seed)
    model = copy.deepcopy(reference.load(base))
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**KINDS[kind] | options)).eval()
    for name, parameter in model.named_parameters():
        if re.search(frozen, name):
            continue
        if re.search("lora_(embedding_)?[AB]", name):
            parameter.data.normal_(0, 0.1)
        elif parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=saves_tables)
    return Trained(folder, model)


def save(base, folder, kind, seed=0, **options):
    trained = train(base, folder / "adapter", kind, seed, saves_tables=False, **options)
    trained.model.merge_and_unload().save_pretrained(folder / "merged")
    return Saved(trained.adapter, folder / "merged")
