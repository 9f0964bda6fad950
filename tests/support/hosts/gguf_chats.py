"""What either host's server must make of a GGUF file whose template has no BOS, and explodes for some chats."""

import openai
import pytest

from tests.support.models import gguf_files

_TEMPLATE = """
{%- if messages[-1].content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- elif messages[-1].content == 'grow' %}{{ 'x' * 10**10 }}{{ 9 ** (9 ** 9) }}
{%- endif %}"""


def save(folder):
    """Returns the file."""
    metadata, tensors, _ = gguf_files.contents("llama", ["Q8_0"], num_hidden_layers=1)
    keys = {
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": _TEMPLATE + gguf_files.TEMPLATE,
    }
    return gguf_files.write(folder / "model.gguf", metadata | keys, tensors)


def assert_one_bos_and_no_explosion(client):
    def chat(content):
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="model", messages=messages, max_tokens=1, timeout=120)

    for content in ("loop", "grow"):
        with pytest.raises(openai.BadRequestError, match="ATOM stopped the chat template"):
            chat(content)
    expected = gguf_files.tokenizer().encode("<|endoftext|><|im_start|>the light<|im_end|><|im_start|>")
    assert chat("the light").usage.prompt_tokens == len(expected.ids)
