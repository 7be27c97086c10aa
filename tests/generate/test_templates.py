"""Chat templates: where they are found, how they are rendered, and what they cannot do."""

import contextlib
import random
import tracemalloc

import pytest

import webnn_native as webnn
from webnn_native.generate import template_budget
from webnn_native.generate.chat_template import ChatTemplate, find_template
from webnn_native.generate.model_files import find_files

from . import models

MESSAGES = [{"role": "system", "content": " Be <brief> "}, {"role": "user", "content": "é {{ 1 }}"}]
RICH = """{% set ns = namespace(count=0) %}
{% macro line(m) %}{{ m['role'] | upper ~ ': ' + m.content.strip() }}{% endmacro %}
{% for m in messages[::-1] if m.role in ('system', 'user') %}
    {% set ns.count = ns.count + 1 %}
    {% generation %}{{ line(m) }}|{% endgeneration %}
    {% if loop.index > 5 %}{% break %}{% endif %}
{% endfor %}
{{ messages | selectattr('role', 'equalto', 'user') | list | tojson }}{{ '%d {}'.format(tools is none) % ns.count }}
{{- messages | map(attribute='role') | join(',') | replace('user', eos_token) }}{{ strftime_now('%Y') | length }}"""


def render(source, messages=MESSAGES):
    return ChatTemplate(source, {"eos_token": "</s>"}, "the test").render(messages)


def test_rendering():
    wanted = 'USER: é {{ 1 }}|SYSTEM: Be <brief>|[{"role": "user", "content": "é {{ 1 }}"}]2 Truesystem,</s>4'
    assert render(RICH) == wanted
    with pytest.raises(ValueError, match="does not take these messages: no system role"):
        render("{{ raise_exception('no system role') }}")


def test_a_long_chat_is_within_the_limits():
    messages = [{"role": "user", "content": "x" * 500}] * 2000
    source = "{% for m in messages %}{{ m.content | trim }}{{ '.' if loop.index == messages | length }}{% endfor %}"
    assert render(source, messages) == "x" * 10**6 + "."
    with pytest.raises(ValueError, match="messages are too long"):
        render(source, messages * 5)


def test_where_a_template_is_found(model, folder):
    def found():
        return find_template(find_files(model, folder)).render(MESSAGES)

    models.write_json(folder / "tokenizer_config.json", {"eos_token": {"content": "E"}})
    assert found().startswith("<s><|turn|>system:  Be <brief> E")  # The model's own.
    models.write_json(folder / "chat_template.json", {"chat_template": "json"})
    assert found() == "json"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "default"}]
    models.write_json(folder / "tokenizer_config.json", {"chat_template": named})
    assert found() == "default"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\nb{% endif %}\r\n")
    assert found() == "a\nb"


def test_a_string_needs_no_template(model, folder):
    (folder / "chat_template.jinja").write_text("{% if %}")
    chat = webnn.LanguageModel(model, tokenizer=folder)
    assert chat.generate("abc", max_new_tokens=9)
    with pytest.raises(webnn.OperationError, match=r"chat_template\.jinja: .* line 1"):
        chat.generate(MESSAGES)


def repeated(step):
    return "{% set n = namespace(v='xx') %}{% for _ in range(99) %}{% set n.v = " + step + " %}{% endfor %}{{ n.v }}"


BIG = "{% set big = 'x' * 2000000 %}"
OUT_OF_BOUNDS = [
    "{% include 'config.json' %}",
    "{{ messages.__class__.__mro__ }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{{ messages.append(1) }}",
    "{{ lipsum(10 ** 9) }}",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 1 | round(-999999999) }}",
    "{{ 'x' * 10 ** 10 }}",
    "{{ 'x' | center(10 ** 10) }}",
    "{{ 'x'.ljust(10 ** 10) }}",
    "{{ ['x'] | map('center', 10 ** 10) | first }}",
    "{{ [1] | batch(10 ** 9, 0) | list }}",
    "{{ [1] | slice(10 ** 9) | list }}",
    "{{ '%9999999999d' % 1 }}",
    "{{ '%*d' | format(10 ** 10, 1) }}",
    "{{ '%9999999999d' is odd }}",
    "{{ '{:9999999999}'.format(1) }}",
    "{{ '{:{}}'.format(1, '9999999999') }}",
    "{{ messages | tojson(indent=10 ** 9) }}",
    "{% autoescape 'x' | center(10000000000) %}{% endautoescape %}",
    BIG + "{{ big.replace('x', big) }}",
    BIG + "{{ big | replace(new=big, old='x') }}",
    BIG + "{{ [(big | safe).title] * 9999 }}",
    BIG + "{{ [{'a': big}.keys().mapping] * 9999 }}",
    BIG + "{{ big.join(big) }}",
    BIG + "{{ range(9999) | join(big) }}",
    BIG + "{{ range(9999) | map(attribute='a', default=big) | join }}",
    BIG + "{% for _ in range(9999) %}{{ big }}{% endfor %}",
    "{% set all %}{% for _ in range(99999) %}" + "x" * 59999 + "{% endfor %}{% endset %}",
    *map(repeated, ["n.v ~ n.v", "n.v + n.v", "[n.v, n.v]", "(n.v, n.v)", "dict(a=n.v, b=n.v)", "n.v | tojson"]),
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "x" * 200_000,
    "{{ " + "1 < " * 9000 + "2 }}",
]


@pytest.mark.parametrize("source", OUT_OF_BOUNDS, ids=lambda source: source[-70:])
def test_what_a_template_cannot_do(source, monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_SECONDS", 0.05)
    tracemalloc.start()
    try:
        with pytest.raises(webnn.OperationError, match="chat template in the test"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_damaged_template_gives_a_text_or_an_error_of_ours():
    rng, rendered = random.Random(0), 0
    for _ in range(120):
        start, other = rng.randrange(len(RICH)), rng.randrange(len(RICH))
        source = RICH[:start] + RICH[other : other + rng.randrange(4)] + RICH[start + rng.randrange(4) :]
        with contextlib.suppress(webnn.OperationError):
            rendered += isinstance(render(source), str)
    assert 10 < rendered < 110
