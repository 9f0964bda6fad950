"""Tiny checkpoints that embed or classify, and what transformers computes with them."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import checkpoints, reference

_ENCODER = {
    "vocab_size": checkpoints.VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 130,
    "layer_norm_eps": 1e-3,
}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 12}
_PADDED = {**_DECODER, "pad_token_id": 1}
_ROBERTA = {**_ENCODER, "type_vocab_size": 1, "pad_token_id": 1}
# The class, its config, and sentence-transformers' pooling and normalizing.
TINY = {
    "bert": ("BertModel", _ENCODER, ("mean", True)),
    "bert-dense": ("BertModel", _ENCODER, ("mean", True)),
    "bert-for-masks": ("BertForMaskedLM", _ENCODER, None),
    "bert-classifier": ("BertForSequenceClassification", {**_ENCODER, "num_labels": 3}, None),
    "roberta-for-masks": ("RobertaForMaskedLM", _ROBERTA, ("mean", False)),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA, ("cls", True)),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", {**_ROBERTA, "num_labels": 1}, None),
    "qwen3-embedding": ("Qwen3ForCausalLM", _DECODER, ("lasttoken", True)),
    "gte-qwen2": ("Qwen2ForCausalLM", {**_DECODER, "is_causal": False}, ("lasttoken", True)),
    "e5-mistral": ("MistralModel", {**_DECODER, "sliding_window": 20}, ("lasttoken", True)),
    "llama-mean": ("LlamaModel", _DECODER, ("mean", False)),
    "llama-classifier": ("LlamaForSequenceClassification", {**_DECODER, "num_labels": 3}, None),
    "mistral-classifier": ("MistralForSequenceClassification", _DECODER, None),
    "qwen2-classifier": ("Qwen2ForSequenceClassification", _DECODER, None),
    "gemma2-classifier": ("Gemma2ForSequenceClassification", {**_DECODER, "sliding_window": 20}, None),
    "roberta-classifier": ("RobertaForSequenceClassification", _ROBERTA, None),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", _DECODER, None),
    "qwen3-reranker": ("Qwen3ForSequenceClassification", {**_PADDED, "num_labels": 1}, None),
    "qwen2-classifier-both-ways": ("Qwen2ForSequenceClassification", {**_PADDED, "is_causal": False}, None),
}
# sentence-transformers' Dense modules, each with its config.
DENSE = {
    "bert-dense": [
        {"in_features": 72, "out_features": 40, "activation_function": "torch.nn.modules.activation.Tanh"},
        {
            "in_features": 40,
            "out_features": 24,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
            "use_residual": True,
        },
    ]
}
# One holds RoBERTa's padding token, and the last fills RoBERTa's table of positions.
INPUTS = [[5], [7, 1, 1, 9, 4], *(checkpoints.prompt(length, seed=length) for length in (9, 70, 33, 128))]
PADDED = [[7, 1, 9, 1, 1], [1, 1], [1, 5], [7, 0, 9, 0], [*checkpoints.prompt(8), *[1] * 3]]
EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who kept the lighthouse?"
TEXTS = ["Bread", "Ein Leuchtturm, 灯台, on a rock.", reference.PASSAGE]
_OLD_KEYS = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken", "max": "max_tokens"}


def save(name, folder):
    class_name, options, pooling = TINY[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**options))
    for parameter_name, parameter in model.named_parameters():
        if "norm.weight" in parameter_name.lower():
            parameter.data.uniform_(0.5, 1.5)
        else:
            parameter.data.normal_(0, 0.3 if parameter.ndim == 1 else 0.12)
    model.save_pretrained(folder)
    # vLLM does not pool without a tokenizer.
    words = tokenizers.models.WordLevel({str(token): token for token in range(checkpoints.VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    if pooling:
        write_modules(folder, *pooling, more=["Dense"] * len(DENSE.get(name, ())))
    for index, config in enumerate(DENSE.get(name, ()), start=2):
        _save_dense(folder / f"{index}_Dense", config)
    return folder


def _save_dense(folder, config):
    shape = (config["out_features"], config["in_features"])
    shapes = {"linear.weight": shape}
    if config.get("bias", True):
        shapes["linear.bias"] = shape[:1]
    if config.get("use_residual"):
        shapes["residual.weight"] = shape
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors")


def _through_dense(folder, config, x):
    weights = load_file(folder / "model.safetensors")
    activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2])()
    out = activation(weights["linear.weight"] @ x + weights.get("linear.bias", 0))
    return out + weights["residual.weight"] @ x if config.get("use_residual") else out


def write_modules(folder, mode, normalize=True, more=()):
    """As released models have them."""
    kinds = ["Transformer", "Pooling", *more, *["Normalize"] * normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = {f"pooling_mode_{key}": own == mode for own, key in _OLD_KEYS.items()}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 72, **flags}))


def classifies(name):
    return "Classification" in TINY[name][0]


@torch.inference_mode()
def expected(name, folder, inputs=INPUTS, token_types=None, model=None):
    """Each input alone, and so with no padding."""
    model = model or reference.load(folder)
    mode, normalize = TINY[name][2] or ("cls", True)
    rows = []
    for index, ids in enumerate(inputs):
        given = {"input_ids": torch.tensor([ids])}
        if token_types:
            given["token_type_ids"] = torch.tensor([token_types[index]])
        if classifies(name):
            rows.append(model(**given).logits[0])
            continue
        hidden = model.base_model(**given).last_hidden_state[0]
        pooled = {"cls": hidden[0], "mean": hidden.mean(0), "lasttoken": hidden[-1]}[mode]
        for number, config in enumerate(DENSE.get(name, ()), start=2):
            pooled = _through_dense(folder / f"{number}_Dense", config, pooled)
        rows.append(pooled / pooled.norm() if normalize else pooled)
    return torch.stack(rows)


def real_embeddings(model):
    """Of TEXTS. The cards of both embedders give a normalized mean."""
    return expected("bert", model, reference.tokenizer(model)(TEXTS).input_ids)


def real_scores():
    """The reranker's logit for QUERY and each of TEXTS."""
    pairs = reference.tokenizer(RERANKER)([QUERY] * len(TEXTS), TEXTS)
    return expected("bert-classifier", RERANKER, pairs.input_ids, pairs.token_type_ids)[:, 0]


def spoil_token(folder, token):
    def spoil(tensors):
        tensors["embeddings.word_embeddings.weight"][token] = torch.nan

    checkpoints.edit_tensors(folder, spoil)


def assert_close(actual, wanted):
    torch.testing.assert_close(torch.as_tensor(actual), wanted, atol=1e-4, rtol=0)
