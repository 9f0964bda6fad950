"""A tokenizer for the tiny models, in which token 0 is "a", and a grammar that lets them count only in part."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import checkpoints, reference

END = checkpoints.VOCABULARY - 1
PATTERN = "[a-m]{5}c[a-m]{6}"
_ALLOWED = [*[range(13)] * 5, [2], *[range(13)] * 6, [END]]


def with_tokenizer(source, tmp_path):
    folder = checkpoints.copy(source, tmp_path)
    letters = "abcdefghijklmnopqrstuvwxyz"
    others = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(letters))
    vocabulary = [*[*letters, *others][:END], "</s>"]
    words = Tokenizer(models.BPE({word: index for index, word in enumerate(vocabulary)}, []))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    checkpoints.edit_config(folder, eos_token_id=END)
    return folder


def greedy(model, prompt):
    """transformers' likeliest tokens among those that PATTERN allows."""
    ids = list(prompt)
    for allowed in _ALLOWED:
        ids.append(allowed[reference.logits(model, ids)[-1, list(allowed)].argmax()])
    return ids[len(prompt) :]
