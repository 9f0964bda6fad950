"""A tiny Nemotron 3 with its MTP head, which transformers lacks. It is stated here around transformers' layers."""

import copy

import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.models import checkpoints


class NemotronWithHead(nn.Module):
    """It has the methods of `heads.WithHead`."""

    def __init__(self):
        super().__init__()
        self.target = checkpoints.random_model("nemotron3")
        self.layers = checkpoints.random_model("nemotron3", num_hidden_layers=2, hybrid_override_pattern="*E")
        self.enorm, self.hnorm = (copy.deepcopy(layer.norm) for layer in self.target.model.layers[:2])
        size = self.target.config.hidden_size
        self.eh_proj = nn.Linear(2 * size, size, bias=False)

    def model(self, ids):
        hidden = self.target.model(ids, use_cache=False).last_hidden_state
        return self.target.lm_head(hidden), hidden

    def head(self, next_ids, prior):
        joined = torch.cat([self.enorm(self.target.model.embeddings(next_ids)), self.hnorm(prior)], dim=-1)
        hidden = self.layers.model(inputs_embeds=self.eh_proj(joined), use_cache=False).last_hidden_state
        return self.target.lm_head(hidden), hidden

    def save(self, folder):
        self.layers.save_pretrained(folder)
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        head = {name.replace("backbone.", "mtp."): stored[name] for name in stored if ".layers." in name}
        head["mtp.layers.1.final_layernorm.weight"] = stored["backbone.norm_f.weight"]
        for name in ("enorm", "hnorm", "eh_proj"):
            head[f"mtp.layers.0.{name}.weight"] = getattr(self, name).weight.detach()
        self.target.save_pretrained(folder)
        checkpoints.edit_tensors(folder, lambda tensors: tensors.update(head))
        checkpoints.edit_config(folder, num_nextn_predict_layers=1)
        return checkpoints.respell_layers(folder)
