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
_GRANITE4_OF_ATTENTION = {
    **_DECODER,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "shared_intermediate_size": 100,
    "mamba_n_heads": 8,
}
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
    "granite4-of-attention": ("GraniteMoeHybridForCausalLM", _GRANITE4_OF_ATTENTION, ("lasttoken", True)),
    "granite4-base": ("GraniteMoeHybridModel", _GRANITE4_OF_ATTENTION, ("mean", True)),
    "llama-classifier": ("LlamaForSequenceClassification", {**_DECODER, "num_labels": 3}, None),
    "mistral-classifier": ("MistralForSequenceClassification", _DECODER, None),
    "qwen2-classifier": ("Qwen2ForSequenceClassification", _DECODER, None),
    "gemma2-classifier": ("Gemma2ForSequenceClassification", {**_DECODER, "sliding_window": 20}, None),
    "roberta-classifier": ("RobertaForSequenceClassification", _ROBERTA, None),
    "qwen3-classifier": ("Qwen3ForSequenceClassification", _DECODER, None),
    "qwen3-reranker": ("Qwen3ForSequenceClassification", {**_PADDED, "num_labels": 1}, None),
    "qwen2-classifier-both-ways": ("Qwen2ForSequenceClassification", {**_PADDED, "is_causal": False}, None),
}
_THREE = {"num_labels": 3}
_DISTIL = {"vocab_size": checkpoints.VOCABULARY, "dim": 72, "hidden_dim": 100, "n_layers": 2, "n_heads": 6}
_MODERN = {
    **_ENCODER,
    **{f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")},
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 20,
    "norm_eps": 1e-3,
    "global_rope_theta": 900.0,
    "local_rope_theta": 50.0,
}
_MODERN_BIASED = {**_MODERN, **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)}
_GEMMA = {
    **_DECODER,
    "use_bidirectional_attention": True,
    "sliding_window": 20,
    "num_hidden_layers": 6,  # of which the last has no window
    "query_pre_attn_scalar": 12,
}
_DEBERTA = {**_ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 72}
# As TINY, but a host starts on only a few of these.
FAMILIES = {
    "mpnet": ("MPNetModel", {**_ENCODER, "max_position_embeddings": 300}, ("mean", True)),
    "mpnet-for-masks": ("MPNetForMaskedLM", _ENCODER, None),
    "mpnet-classifier": ("MPNetForSequenceClassification", _ENCODER | _THREE, None),
    "distilbert": ("DistilBertModel", _DISTIL, ("mean", True)),
    "distilbert-for-masks": ("DistilBertForMaskedLM", _DISTIL, None),
    "distilbert-classifier": ("DistilBertForSequenceClassification", _DISTIL | _THREE, None),
    "modernbert": ("ModernBertModel", _MODERN, ("mean", True)),
    "modernbert-for-masks": ("ModernBertForMaskedLM", {**_MODERN_BIASED, "hidden_activation": "silu"}, None),
    "modernbert-classifier": (
        "ModernBertForSequenceClassification",
        {**_MODERN, **_THREE, "classifier_pooling": "mean"},
        None,
    ),
    "modernbert-reranker": (
        "ModernBertForSequenceClassification",
        {**_MODERN_BIASED, "num_labels": 1, "classifier_activation": "silu"},
        None,
    ),
    "nomic": ("NomicBertModel", _ENCODER, ("mean", True)),
    "nomic-for-masks": ("NomicBertForMaskedLM", _ENCODER, None),
    "nomic-classifier": ("NomicBertForSequenceClassification", _ENCODER | _THREE, None),
    "gte": ("GteModel", {**_ENCODER, "type_vocab_size": 0}, ("cls", True)),
    "gte-for-masks": ("GteForMaskedLM", _ENCODER, None),
    "gte-reranker": ("GteForSequenceClassification", {**_ENCODER, "num_labels": 1}, None),
    "embedding-gemma": ("Gemma3TextModel", _GEMMA, ("mean", True)),
    "bert-tokens": ("BertForTokenClassification", _ENCODER | _THREE, None),
    "roberta-tokens": ("RobertaForTokenClassification", _ROBERTA, None),
    "xlm-roberta-tokens": ("XLMRobertaForTokenClassification", _ROBERTA, None),
    "distilbert-tokens": ("DistilBertForTokenClassification", _DISTIL, None),
    "mpnet-tokens": ("MPNetForTokenClassification", _ENCODER, None),
    "modernbert-tokens": ("ModernBertForTokenClassification", _MODERN, None),
    "nomic-tokens": ("NomicBertForTokenClassification", _ENCODER, None),
    "gte-tokens": ("GteForTokenClassification", _ENCODER, None),
    "llama-tokens": ("LlamaForTokenClassification", _DECODER, None),
    "qwen2-tokens": ("Qwen2ForTokenClassification", _DECODER, None),
    "qwen3-tokens": ("Qwen3ForTokenClassification", _PADDED, None),
    # These have no row.
    "albert": ("AlbertModel", _ENCODER, ("mean", True)),
    "camembert-for-masks": ("CamembertForMaskedLM", _ROBERTA, ("mean", True)),
    "electra-for-pretraining": ("ElectraForPreTraining", _ENCODER, None),
    "electra-tokens": ("ElectraForTokenClassification", _ENCODER, None),
    "deberta-classifier": ("DebertaV2ForSequenceClassification", {**_DEBERTA, **_THREE, "type_vocab_size": 2}, None),
}
_ALL = TINY | FAMILIES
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
    ],
    "embedding-gemma": [
        {"in_features": inputs, "out_features": outputs, "bias": False, "activation_function": "torch.nn.Identity"}
        for inputs, outputs in ((72, 96), (96, 72))
    ],
}
# One holds RoBERTa's padding token, and the last fills RoBERTa's table of positions.
INPUTS = [[5], [7, 1, 1, 9, 4], *(checkpoints.prompt(length, seed=length) for length in (9, 70, 33, 128))]
PADDED = [[7, 1, 9, 1, 1], [1, 1], [1, 5], [7, 0, 9, 0], [*checkpoints.prompt(8), *[1] * 3]]
REAL_MPNET = "sentence-transformers/all-mpnet-base-v2"
REAL_TAGGER = "dslim/bert-base-NER"
REAL_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who kept the lighthouse?"
TEXTS = ["Bread", "Ein Leuchtturm, 灯台, on a rock.", reference.PASSAGE]
_OLD_KEYS = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken", "max": "max_tokens"}


def save(name, folder):
    class_name, options, pooling = _ALL[name]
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
    return "Classification" in _ALL[name][0]


def save_reward_model(folder, architecture):
    """Qwen2.5-Math's, which transformers lacks. Returns each token's scores for INPUTS, by its head in torch."""
    model = reference.load(save("qwen2-classifier", folder)).model
    layers = (torch.nn.Linear(72, 72), torch.nn.ReLU(), torch.nn.Linear(72, 2 if "Process" in architecture else 1))
    head = torch.nn.Sequential(*layers)

    def replace_head(tensors):
        del tensors["score.weight"]
        tensors.update({f"score.{name}": weight for name, weight in head.state_dict().items()})

    checkpoints.edit_tensors(folder, replace_head)
    remote = {"AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig", "AutoModel": f"modeling_qwen2_rm.{architecture}"}
    checkpoints.edit_config(folder, architectures=[architecture], auto_map=remote)
    with torch.inference_mode():
        return [head(model(torch.tensor([ids])).last_hidden_state[0]) for ids in INPUTS]


def as_remote_gte(folder):
    """Gives a GTE the config of the first releases, which no transformers has a class for."""
    checkpoints.edit_config(
        folder,
        ["rope_parameters"],
        architectures=["NewModel"],
        model_type="new",
        auto_map={"AutoConfig": "configuration.NewConfig", "AutoModel": "modeling.NewModel"},
        position_embedding_type="rope",
        rope_theta=500,
        rope_scaling={"type": "ntk", "factor": 8.0},
    )


def as_remote_nomic(folder):
    """Gives a Nomic the keys that its remote code reads, and none of transformers' own."""
    own = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "layer_norm_eps", "head_dim"]
    sizes = {"n_embd": 72, "n_inner": 100, "n_head": 6, "n_layer": 2, "n_positions": 8192}
    off = ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved")
    rotary = {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
    checkpoints.edit_config(
        folder,
        [*own, "rope_parameters", "max_position_embeddings"],
        auto_map={"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
        activation_function="swiglu",
        layer_norm_epsilon=1e-3,
        **sizes,
        **rotary,
        **dict.fromkeys(off, False),
    )


@torch.inference_mode()
def expected(name, folder, inputs=INPUTS, token_types=None, model=None):
    """Each input alone, and so with no padding. A classifier of tokens gives its inputs' rows end to end."""
    model = model or reference.load(folder)
    mode, normalize = _ALL[name][2] or ("cls", True)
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
    return torch.vstack(rows)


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
