"""transformers with what it would cache rounded to FP8."""

import torch
import transformers

from atom_core.runtime.cache import FP8
from tests.support.models import checkpoints, reference

KEY_SCALE = 0.011
VALUE_SCALE = 0.0047  # small enough that a few values reach 448


def rounded(x, scale):
    return (x * (1 / scale)).clamp(-448, 448).to(FP8).float() * scale


def save_with_scales(name, folder):
    """With the names of compressed-tensors and of ModelOpt."""
    checkpoints.save(name, folder)

    def add(tensors):
        for attention in {key.partition(".o_proj")[0] for key in tensors if ".self_attn.o_proj" in key}:
            tensors[f"{attention}.k_scale"] = torch.tensor([KEY_SCALE])
            tensors[f"{attention}.v_proj.v_scale"] = torch.tensor(VALUE_SCALE)

    checkpoints.edit_tensors(folder, add)
    return folder


class _RoundingCache(transformers.DynamicCache):
    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        return super().update(*map(rounded, (keys, values), self.scales), *args, **kwargs)


@torch.inference_mode()
def logits(folder, token_ids, has_scales=True):
    """For MLA transformers caches the latent and the rotated key, which share the keys' scale."""
    model = reference.load(folder)
    scales = (KEY_SCALE, KEY_SCALE if hasattr(model.config, "kv_lora_rank") else VALUE_SCALE) if has_scales else (1, 1)
    return model(torch.tensor([token_ids]), past_key_values=_RoundingCache(model.config, scales)).logits[0]


def assert_rounded_alike(actual, expected, unrounded):
    """A value that lies between two codes can tip either way, which is rare, and small beside the rounding itself."""
    assert (actual - expected).abs().median() < (unrounded - expected).abs().median() / 20


def assert_prompt_logprobs(actual, folder, token_ids):
    def of_prompt(scores):
        return scores.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]]

    assert_rounded_alike(actual, of_prompt(logits(folder, token_ids)), of_prompt(reference.logits(folder, token_ids)))
