"""Tiny checkpoints with sentence-transformers' settings, and the tokens that each must make of a text.

The tokens are spelled out, since only one environment has that library. The core's tests hold them against it.
"""

import json
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.models import checkpoints, pooling, reference

_SPECIAL = ["<unk>", "<pad>", "<s>", "</s>", "<SYSTEM>", "<USER>", "<QUERY>", "<DOCUMENT>", "<DONE>", "<ANSWER>"]
# ATOM and the library each probe a template with some of the single characters.
_WORDS = [*_SPECIAL, *"abc012347", "find:", "keep:", "kettle", "boils", "water", "Kettle"]
PADDING = _WORDS.index("<pad>")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role | upper }}> {{ m.content }} <DONE> {% endfor %}"
    "{% if add_generation_prompt %}<ANSWER>{% endif %}"
)
TEXT = "a Kettle boils"
OTHER_TEXT = "water"
LONG_TEXT = "a" + " water" * 30
MAX_LENGTH = 14
_PROMPTS = {"prompts": {"query": "find: ", "document": "keep: "}, "default_prompt_name": "query"}


def transformer_settings(task="feature-extraction", message=None, **more):
    """sentence_bert_config.json, as version 6 writes it."""
    is_embedder = task == "feature-extraction"
    method = {"method": "forward", "method_output_name": "last_hidden_state" if is_embedder else "logits"}
    return {
        "transformer_task": task,
        "modality_config": {"text": method} | ({"message": method | message} if message is not None else {}),
        "module_output_name": "token_embeddings" if is_embedder else "scores",
        **more,
    }


class Case(NamedTuple):
    model: str
    """In `pooling.TINY`."""
    transformer: dict
    settings: dict
    tokens: dict
    """By the prompt's name, where None is the default, and the input."""


_CHAT = {"message": {"format": "flat"}, "processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
CASES = {
    "chat": Case(
        "qwen3-embedding",
        transformer_settings(**_CHAT),
        {**_PROMPTS, "truncate_dim": 24, "similarity_fn_name": "dot"},
        {
            (None, TEXT): "<SYSTEM> find: <DONE> <USER> a Kettle boils <DONE> <ANSWER>",
            (None, OTHER_TEXT): "<SYSTEM> find: <DONE> <USER> water <DONE> <ANSWER>",
            (None, LONG_TEXT): "<SYSTEM> find: <DONE> <USER> a" + " water" * 7 + " <DONE> <ANSWER>",
            ("document", TEXT): "<SYSTEM> keep: <DONE> <USER> a Kettle boils <DONE> <ANSWER>",
        },
    ),
    "prefix": Case(
        "llama-mean",
        {"max_seq_length": MAX_LENGTH, "do_lower_case": True},
        {**_PROMPTS, "similarity_fn_name": "euclidean"},
        {
            (None, TEXT): "find: a kettle boils </s>",
            (None, OTHER_TEXT): "find: water </s>",
            (None, LONG_TEXT): "find: a" + " water" * 11 + " </s>",
            ("document", TEXT): "keep: a kettle boils </s>",
        },
    ),
    "chat-reranker": Case(
        "qwen3-reranker",
        transformer_settings("sequence-classification", **_CHAT),
        {**_PROMPTS, "model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.activation.Tanh"},
        {
            (None, (TEXT, OTHER_TEXT)): (
                "<SYSTEM> find: <DONE> <QUERY> a Kettle boils <DONE> <DOCUMENT> water <DONE> <ANSWER>"
            ),
        },
    ),
    "reranker": Case(
        "qwen3-reranker",
        transformer_settings("sequence-classification"),
        {**_PROMPTS, "model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.activation.Tanh"},
        {(None, (TEXT, OTHER_TEXT)): "find: a Kettle boils water </s>"},
    ),
}


def write_json(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))


def edit_json(path, **values):
    write_json(path, json.loads(path.read_text()) | values)


def save_tokenizer(folder, ends=True, **options):
    """It ends a text with </s>, and has a chat template whether or not the model uses it."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(_SPECIAL)
    if ends:
        ending = [("</s>", _WORDS.index("</s>"))]
        words.post_processor = processors.TemplateProcessing("$A </s>", "$A $B </s>", ending)
    marks = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    options = {"chat_template": TEMPLATE, **marks, **options}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)


def save(name, folder):
    case = CASES[name]
    pooling.save(case.model, folder)
    save_tokenizer(folder, **{} if "max_seq_length" in case.transformer else {"model_max_length": MAX_LENGTH})
    if pooling.classifies(case.model):
        module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
        write_json(folder / "modules.json", [module])
    write_json(folder / "sentence_bert_config.json", case.transformer)
    write_json(folder / "config_sentence_transformers.json", case.settings)
    return folder


def save_remote_embedder(folder):
    """As gte-Qwen2 was released: only its remote code drops the causal mask, and appends the last token."""
    checkpoints.edit_config(pooling.save("qwen3-embedding", folder), is_causal=False)
    wanted = pooling.expected("qwen3-embedding", folder, [token_ids("a Kettle boils </s>")])
    checkpoints.edit_config(folder, ["is_causal"], auto_map={"AutoModel": "modeling_qwen.Qwen3Model"})
    save_tokenizer(folder, ends=False)
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    return wanted


def token_ids(tokens):
    return [_WORDS.index(word) for word in tokens.split()]


def expected(name, folder, *inputs, prompt_name=None):
    """The embedding of each text, or the score of each pair."""
    case = CASES[name]
    results = pooling.expected(case.model, folder, [token_ids(case.tokens[prompt_name, one]) for one in inputs])
    if pooling.classifies(case.model):
        return results[:, 0].tanh()
    return results[:, : case.settings.get("truncate_dim")]


def expected_similarity(name, folder):
    """Of TEXT and OTHER_TEXT."""
    first, second = expected(name, folder, TEXT, OTHER_TEXT)
    is_dot = CASES[name].settings["similarity_fn_name"] == "dot"
    return torch.stack([first @ second if is_dot else -(first - second).norm()])


# As vLLM documents them for Qwen3-Reranker, with this tokenizer's words for "no" and "yes".
RERANKER_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["0", "1"],
    "is_original_qwen3_reranker": True,
}


def save_answering_reranker(folder, name="qwen3", as_cross_encoder=True, **changes):
    """A model that generates, and whose score is its logit for "1" less that for "0"."""
    checkpoints.random_model(name, **changes).save_pretrained(folder)
    save_tokenizer(folder, ends=False)
    if not as_cross_encoder:
        return folder
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.modules.logit_score.LogitScore"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    write_json(folder / "modules.json", modules)
    false_id, true_id = token_ids("0 1")
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": true_id, "false_token_id": false_id})
    settings = transformer_settings("text-generation", **_CHAT) | {"module_output_name": "causal_logits"}
    write_json(folder / "sentence_bert_config.json", settings)
    model = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    write_json(folder / "config_sentence_transformers.json", model)
    return folder


ANSWERED_CHAT = "<QUERY> a Kettle boils <DONE> <DOCUMENT> water <DONE> <ANSWER>"
"""What such a CrossEncoder makes of TEXT and OTHER_TEXT."""


def expected_answer(folder, tokens):
    no, yes = reference.logits(folder, token_ids(tokens))[-1, token_ids("0 1")]
    return (yes - no)[None]
