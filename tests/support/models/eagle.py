"""A tiny model with an EAGLE3 head, and a plain statement of that head from transformers' parts."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from tests.support.models import checkpoints

CYCLE = 13
TAPPED = [2, 3, 3]  # as hosts choose them in a model of six layers
_SIZE = checkpoints.COMMON["hidden_size"]


def stride(start, step, length):
    """No token tells by itself what follows it."""
    return [(start + step * index) % CYCLE for index in range(length)]


STRIDES = [stride(0, 1, 5), stride(9, 2, 70), stride(3, 3, 4)]


class WithEagle(nn.Module):
    def __init__(self, own_embeddings=False, norm_before_residual=False):
        super().__init__()
        self.target = checkpoints.random_model("llama", num_hidden_layers=6)
        parts = checkpoints.random_model("llama", num_hidden_layers=1, intermediate_size=60).model
        self.norm_before_residual = norm_before_residual
        self.config = parts.config
        self.rotary = [parts.rotary_emb]
        (self.midlayer,) = parts.layers
        attention = self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(attention, name, nn.Linear(2 * _SIZE, getattr(attention, name).out_features, bias=False))
        self.midlayer.hidden_norm = nn.RMSNorm(_SIZE, self.config.rms_norm_eps)
        self.midlayer.hidden_norm.weight.data.uniform_(0.5, 1.5)
        self.norm = parts.norm
        self.fc = nn.Linear(len(TAPPED) * _SIZE, _SIZE, bias=False)
        self.embed_tokens = nn.Embedding(checkpoints.VOCABULARY, _SIZE) if own_embeddings else None
        self.target_ids = torch.randperm(40)
        self.lm_head = nn.Linear(_SIZE, len(self.target_ids), bias=False)

    def model(self, ids):
        """Logits, and what the head takes."""
        output = self.target(ids, output_hidden_states=True, use_cache=False)
        return output.logits, self.fc(torch.cat([output.hidden_states[layer] for layer in TAPPED], dim=-1))

    def head(self, next_ids, prior):
        """Logits over the target's vocabulary, and what its next pass takes."""
        layer = self.midlayer
        length = next_ids.shape[1]
        embeddings = (self.embed_tokens or self.target.get_input_embeddings())(next_ids)
        normalized = layer.hidden_norm(prior)
        joined = torch.cat([layer.input_layernorm(embeddings), normalized], dim=-1)
        angles = self.rotary[0](prior, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        attention_out, _ = layer.self_attn(joined, position_embeddings=angles, attention_mask=mask)
        residual = (normalized if self.norm_before_residual else prior) + attention_out
        residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
        logits = torch.full((*next_ids.shape, checkpoints.VOCABULARY), -1e4)
        logits[..., self.target_ids] = self.lm_head(self.norm(residual))
        return logits, residual

    def learn_to_stride(self):
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        for turn in range(120):
            length = 12 if turn % 3 else 100
            ids = torch.tensor(
                [stride(int(torch.randint(CYCLE, ())), 1 + row % 3, length) for row in range(240 // length + 1)]
            )
            logits, prior = self.model(ids[:, :-3])
            loss = nn.functional.cross_entropy(logits[:, 1:].mT, ids[:, 2:-2])
            for ahead in (1, 2):
                logits, prior = self.head(ids[:, ahead : ahead - 3], prior)
                loss += nn.functional.cross_entropy(logits.mT, ids[:, ahead + 1 :][:, : logits.shape[1]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def save(self, root):
        """The target's folder and the head's. With `norm_before_residual`, as the speculators library has it."""
        self.target.save_pretrained(root / "target")
        tensors = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("target.")}
        tensors["d2t"] = self.target_ids - torch.arange(len(self.target_ids))
        tensors["t2d"] = torch.arange(checkpoints.VOCABULARY) < len(self.target_ids)
        config = self.config.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
        if self.norm_before_residual:
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        (root / "head").mkdir()
        save_file(tensors, root / "head/model.safetensors")
        (root / "head/config.json").write_text(json.dumps(config | {"draft_vocab_size": len(self.target_ids)}))
        return root / "target", root / "head"
