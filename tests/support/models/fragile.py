"""A tiny model with a tokenizer, in which one token makes everything after it NaN."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import checkpoints

END, THINK, END_THINK, POISON = range(256, 260)
VOCABULARY = 260
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def save(folder):
    """The model never writes POISON unless a request leaves it no other token."""
    model = checkpoints.random_model("llama", vocab_size=VOCABULARY, eos_token_id=END)
    with torch.no_grad():
        # Channel 0 stays positive through all layers, and counts against POISON alone.
        model.model.embed_tokens.weight[:, 0] = 0.5
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = 0
            layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[POISON, 0] = -1e4
        model.model.embed_tokens.weight[POISON] = torch.nan
    model.save_pretrained(folder)

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>", "<think>", "</think>", "<poison>"]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", extra_special_tokens=["<poison>"], chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder
