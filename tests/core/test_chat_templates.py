"""A chat template is stopped before it takes the time or the memory of a server, and a sound one renders as before."""

import logging
import threading
import tracemalloc

import pytest
from jinja2 import TemplateError, meta, sandbox
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from atom_core.checkpoint.files import locate
from atom_core.hosting import chat_templates, patching
from tests.support.cli import run
from tests.support.models import gguf_files, reference

CHAT = [{"role": "user", "content": "a b"}]
_LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
_AGAIN = "{% set n = namespace(x=FIRST) %}{% for _ in range(99) %}{% set n.x = NEXT %}{% endfor %}{{ n.x }}"
_BIG = "{% set big = 'x' * 500000 %}"

ENDLESS = {
    "loops": _LOOPS.replace("BODY", ""),
    "loops that drop generators": _LOOPS.replace("BODY", "{% set _ = [1, 2] | select | first %}"),
    "loops that write": _LOOPS.replace("BODY", "x" * 100),
    "loops that fill a variable": "{% set x %}" + _LOOPS.replace("BODY", "x" * 100) + "{% endset %}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "branching recursion": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "doubled text": _AGAIN.replace("FIRST", "'x'").replace("NEXT", "n.x + n.x"),
    "doubled with a tilde": _AGAIN.replace("FIRST", "'x'").replace("NEXT", "n.x ~ n.x"),
    "nested lists": _AGAIN.replace("FIRST", "[]").replace("NEXT", "[n.x, n.x]"),
    "nested namespaces": _AGAIN.replace("FIRST", "1").replace("NEXT", "namespace(a=n.x, b=n.x)"),
    "squared numbers": _AGAIN.replace("FIRST", "9").replace("NEXT", "n.x * n.x"),
    "a long source": "x" * 200_001,
    **{
        expression: _BIG + "{{ " + expression + " }}"
        for expression in (
            "'x' * 10**9",
            "10**8 * [1]",
            "9 ** (9 ** 9)",
            "'x' | center(10**9)",
            "'x'.ljust(10**9)",
            "'%1000000000d' % 1",
            "'%*d' | format(10**9, 1)",
            "'{:1000000000}'.format(1)",
            "'{:{}}'.format(1, 10**9)",
            "big[:30000].replace('x', big)",
            "big[:30000] | replace(new=big, old='x')",
            "range(9999) | map('string') | join(big)",
            "big.join(big[:9999])",
            "[1] | batch(10**8, 0) | list",
            "[1] | tojson(indent=10**9)",
            "1 | round(10**9, 'ceil')",
            "dict.fromkeys(range(9999), big)",
            "lipsum(10**9)",
        )
    },
}
_OF_TOOLS = """
{%- macro describe(tool) %}{{ tool | tojson(indent=2) | indent(4) }}{% endmacro %}
{%- set state = namespace(seen=[], text='') %}
{%- for tool in tools %}{{ describe(tool) }}{% endfor %}
{%- for message in messages[::-1] if message.role in ('user', 'assistant') %}
    {%- set state.seen = state.seen + [message.role] %}
    {%- set state.text = state.text ~ loop.index ~ message.content.split('</think>')[-1].strip() %}
    {%- for key, value in message.items() %}{{ '{}={!r:>9}'.format(key, value[:5]) }}{% endfor %}
    {%- generation %}{{ '%s: %d' % (message.role, loop.index0 % 2 * 3) }}{% endgeneration %}
{%- endfor %}
{{- state.seen | unique | join(', ') }}{{ state.text | replace('a', '&amp;') | trim }}{{ '=' * 20 }}{{ nothing }}
{{- messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list | length }}
"""


def render(template, messages=CHAT, **options):
    chat_template_utils._compile_jinja_template.cache_clear()
    return chat_template_utils.render_jinja_template([messages], chat_template=template, **options)


@pytest.fixture
def bound(monkeypatch):
    """Applies the patch until the test ends."""
    initialize = sandbox.SandboxedEnvironment.__init__
    monkeypatch.setattr(sandbox.SandboxedEnvironment, "__init__", getattr(initialize, "__wrapped__", initialize))
    yield lambda: patching.apply(chat_templates.PATCHES, logging.getLogger(__name__))
    chat_template_utils._compile_jinja_template.cache_clear()


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_template_is_stopped(bound, monkeypatch, name):
    monkeypatch.setattr(chat_templates, "_SECONDS", 0.1)
    bound()
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match="ATOM stopped the chat template"):
            render(ENDLESS[name])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 << 20


def test_many_values_that_are_each_small_enough(bound, monkeypatch):
    monkeypatch.setattr(chat_templates, "_BYTES", 20 << 20)
    bound()
    chain = "{% for _ in range(2000) %}{% set n.x = namespace(earlier=n.x, text=big ~ 1) %}{% endfor %}"
    with pytest.raises(TemplateError, match="MiB of memory"):
        render(_BIG + "{% set n = namespace(x=1) %}" + chain)


def test_only_the_chat_that_explodes_is_stopped_in_any_thread(bound, monkeypatch):
    monkeypatch.setattr(chat_templates, "_SECONDS", 0.1)
    bound()
    template = "{% if messages[0].content == 'boom' %}" + ENDLESS["loops"] + "{% endif %}fine"
    results = []

    def serve():
        for content in ("boom", "hello"):
            try:
                results.append(render(template, [{"role": "user", "content": content}])[0])
            except TemplateError:
                results.append("stopped")

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    thread.join(30)
    assert results == ["stopped", ["fine"]]


def test_a_hosts_own_look_at_a_template_computes_nothing(bound):
    bound()
    tree = sandbox.ImmutableSandboxedEnvironment().parse("{{ 9 ** (9 ** 9) }}{{ 'x' | center(999999999999) }}{{ a }}")
    assert meta.find_undeclared_variables(tree) == {"a"}


def test_the_sandbox_still_guards_what_it_did(bound):
    bound()
    with pytest.raises(sandbox.SecurityError):
        render("{{ messages.append(1) }}")


@pytest.mark.parametrize("with_mask", [False, True])
def test_a_sound_template_renders_a_long_chat_as_before(bound, with_mask):
    real = AutoTokenizer.from_pretrained(locate(reference.REAL_MODEL, weights=False, tokenizer=True)).chat_template
    messages = [{"role": role, "content": "a b\n" * 1500} for role in ("user", "assistant") * 150]
    options = {"tools": [{"name": "f", "parameters": {"a": [1, 2]}}], "return_assistant_tokens_mask": with_mask}
    expected = [render(template, messages, **options) for template in (real, _OF_TOOLS)]
    bound()
    assert [render(template, messages, **options) for template in (real, _OF_TOOLS)] == expected


def test_an_agents_hundreds_of_short_tool_calls_render_as_before(bound):
    """Mistral's template gathers the messages in a list, and Gemma 4's looks back from each one."""
    template = (
        "{% set all = namespace(seen=[]) %}{% for message in messages %}{% set all.seen = all.seen + [message] %}"
        "{% for earlier in messages[:loop.index0] %}{% if earlier.role == 'user' %}.{% endif %}{% endfor %}"
        "{% endfor %}{{ all.seen | length }}"
    )
    messages = list(CHAT)
    for number in range(300):
        call = {"function": {"name": "look_up", "arguments": {"number": number}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    expected = render(template, messages)
    bound()
    assert render(template, messages) == expected


@pytest.mark.usefixtures("own_cache", "bound")
def test_the_command_stops_a_files_template(tmp_path):
    metadata, tensors, _ = gguf_files.contents("llama", ["Q4_K"], num_hidden_layers=1)
    file = gguf_files.write(
        tmp_path / "model.gguf", metadata | {"tokenizer.chat_template": "{{ 'x' * 10**8 }}"}, tensors
    )
    assert "ATOM stopped the chat template" in run("generate", file, "hello", status=1)
    run("generate", file, "hello", "--raw", "--max-tokens", 1)
