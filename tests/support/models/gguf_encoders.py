"""Embedders and rerankers in GGUF, written by the gguf package in the way of llama.cpp's converter."""

import re

import gguf
import torch

from tests.support.models import gguf_files

_POOLING_TYPES = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS}
_RERANK_TEMPLATE = '<|im_start|>The answer can only be "yes" or "no".\nQuery: {query}\nText: {document}<|im_end|>\n\n'


def wordpiece(tokenizer):
    """The metadata of a BERT's tokenizer."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = set(tokenizer.all_special_tokens)
    keys = {
        "model": "bert",
        "tokens": [one if one in special else one[2:] if one.startswith("##") else f"▁{one}" for one in tokens],
        "token_type": [int(gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL) for token in tokens],
        "cls_token_id": tokenizer.cls_token_id,
        "seperator_token_id": tokenizer.sep_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def contents(model, mode=None):
    """The metadata and the tensors of a BERT or a RoBERTa of transformers, which pools in this `mode`."""
    config = model.config
    first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings - first_position,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        **({"pooling_type": int(_POOLING_TYPES[mode])} if mode else {}),
    }
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    tensors = {}
    for name, weight in model.state_dict().items():
        if "pooler" not in name:
            bare_name = re.sub(r"^classifier(?=\.\w+$)", "classifier.out_proj", re.sub(r"^(ro)?berta?\.", "", name))
            stored_name = name_map.get_name(bare_name, (".weight", ".bias"))
            tensors[stored_name] = (weight[first_position:] if "position" in name else weight).numpy(), "F32"
    return {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in keys.items()}, tensors


@torch.inference_mode()
def save_yes_or_no(folder, query, documents):
    """A file like Qwen3-Reranker's, and the logit that it must give each document."""
    metadata, tensors, model = gguf_files.contents("qwen3", ["F16"], num_hidden_layers=1)
    yes_and_no = [40, 41]
    tensors["cls.output.weight"] = tensors.pop("output.weight")[0][yes_and_no], "F16"
    metadata |= {
        "qwen3.pooling_type": int(gguf.PoolingType.RANK),
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": _RERANK_TEMPLATE,
    }
    prompts = (_RERANK_TEMPLATE.format(query=query, document=document) for document in documents)
    inputs = (torch.tensor([gguf_files.tokenizer().encode(prompt).ids]) for prompt in prompts)
    yes, no = torch.cat([model(ids).logits[:, -1, yes_and_no] for ids in inputs]).T
    return gguf_files.write(folder / "model.gguf", metadata, tensors), yes - no
