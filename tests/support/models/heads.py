"""Tiny models with an MTP head, stored as released, and a plain statement of each head around transformers' layer."""

import copy
import json
import re

import torch
from torch import nn

from tests.support.models import checkpoints

NAMES = ["deepseek-v3", "glm4-moe", "deepseek-v32", "glm-dsa", "deepseek-v4", "qwen3-next", "qwen3.5", "qwen3.5-moe"]
CYCLE = 23
COUNTING = [[token % CYCLE for token in range(start, start + length)] for start, length in ((0, 5), (9, 70), (3, 1))]
_LAST = {"layer_types": "full_attention", "indexer_types": "full", "mlp_layer_types": "moe"}
_LAYERS = 3


class WithHead(nn.Module):
    """`whole` has one layer more than the model. That layer and its ending are the head's."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.lanes = name == "deepseek-v4"
        options = checkpoints.TINY[name].options
        last = _LAST | ({"layer_types": "sliding_attention"} if self.lanes else {})
        longer = {key: [*options[key], kind] for key, kind in last.items() if key in options}
        self.whole = checkpoints.random_model(name, num_hidden_layers=_LAYERS + 1, **longer)
        decoder = self.whole.get_decoder()
        self.final, self.enorm, self.hnorm = (_varied(decoder.norm) for _ in range(3))
        self.collapse = _varied(decoder.hc_head) if self.lanes else nn.Identity()
        self.eh_proj = nn.Linear(2 * len(decoder.norm.weight), len(decoder.norm.weight), bias=False)

    def _run(self, ids, replacement=None):
        """The last layer's input and output, and the final hidden states."""
        decoder = self.whole.get_decoder()
        seen = []
        layer = decoder.layers[-1]
        with (
            layer.register_forward_pre_hook(
                lambda _, args: (replacement is not None and (replacement, *args[1:])) or None
            ),
            layer.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])),
        ):
            hidden = decoder(input_ids=ids, use_cache=False).last_hidden_state
        return *seen, hidden

    def model(self, ids):
        """Logits, and what the head takes."""
        stream, _, _ = self._run(ids)
        hidden = self.final(self.collapse(stream))
        return self.whole.lm_head(hidden), stream if self.lanes else hidden

    def head(self, next_ids, prior):
        token = self.enorm(self.whole.get_input_embeddings()(next_ids))
        joined = torch.cat([token[:, :, None].expand_as(prior) if self.lanes else token, self.hnorm(prior)], dim=-1)
        _, stream, hidden = self._run(next_ids, self.eh_proj(joined))
        return self.whole.lm_head(hidden), stream if self.lanes else hidden

    def learn_to_count(self, head_learns_below=CYCLE):
        """Each token is followed by the next, modulo CYCLE."""
        optimizer = torch.optim.Adam(self.parameters(), 5e-3)
        ids = (torch.arange(4)[:, None] * 6 + torch.arange(40)) % CYCLE
        for _ in range(30):
            logits, prior = self.model(ids[:, :-3])
            loss = nn.functional.cross_entropy(logits.mT, ids[:, 1:-2])
            for ahead in (1, 2):
                logits, prior = self.head(ids[:, ahead : ahead - 3], prior)
                goals = ids[:, ahead + 1 :][:, : logits.shape[1]]
                loss += nn.functional.cross_entropy(logits.mT, goals.where(goals < head_learns_below, CYCLE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def save(self, folder):
        self.whole.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text |= {key: text[key][:_LAYERS] for key in _LAST if key in text}
        text |= {"num_hidden_layers": _LAYERS, "num_nextn_predict_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))
        checkpoints.edit_tensors(folder, self._as_released)
        return checkpoints.count_hash_layers(folder)

    def _as_released(self, tensors):
        final = next(name for name in tensors if re.fullmatch(r"model\.(language_model\.)*norm\.weight", name))
        own = {"enorm": self.enorm.weight, "hnorm": self.hnorm.weight, "norm": tensors[final]}
        tensors[final] = self.final.weight.detach()
        layer = f"{final.removesuffix('norm.weight')}layers.{_LAYERS}."
        if self.lanes:
            head = block = "mtp.0."
            own |= dict(zip(("e_proj", "h_proj"), self.eh_proj.weight.chunk(2, dim=1), strict=True))
            for part in ("fn", "base", "scale"):
                tensors[f"{head}hc_head_{part}"] = tensors[f"model.hc_head.hc_{part}"]
                tensors[f"model.hc_head.hc_{part}"] = getattr(self.collapse, f"hc_{part}").detach()
        elif "qwen" in self.name:
            head = "mtp."
            block = "mtp.layers.0."
            own |= {"pre_fc_norm_embedding": own.pop("enorm"), "pre_fc_norm_hidden": own.pop("hnorm")}
            own = {name: own[name] for name in own if name not in ("enorm", "hnorm")} | {"fc": self.eh_proj.weight}
        else:
            head = block = layer
            own["shared_head.norm"] = own.pop("norm")
            own["eh_proj"] = self.eh_proj.weight
            own |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
        for name in [name for name in tensors if name.startswith(layer)]:
            tensors[name.replace(layer, block)] = tensors.pop(name)
        tensors |= {f"{head}{name}.weight": value.detach().contiguous().clone() for name, value in own.items()}


def _varied(module):
    varied = copy.deepcopy(module)
    for parameter in varied.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return varied
