"""Small chat templates, one for each way in which real ones write calls, thoughts and turns.

Most of their markers are made up, so that only learning can find them.
"""

import functools

from triolet.model._text.templates._template import ChatTemplate

_NO = "{{ raise_exception('No') }}"
_SYSTEM_ONLY_FIRST = "{% if m.role == 'system' and not loop.first %}" + _NO + "{% endif %}"
_ALTERNATE = (
    "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if (m.role == 'user') != state.wants_user %}" + _NO + "{% endif %}"
    "{% set state.wants_user = not state.wants_user %}{% endif %}"
)
_ONE_CALL = "{% if m.tool_calls | length > 1 %}" + _NO + "{% endif %}"
_RAW_VALUE = "{{ value if value is string else value | tojson }}"
_THOUGHT = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"


def each_call(text, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{text}{{% endfor %}}"
    )


def each_argument(text, between="", items="f.arguments | items"):
    return (
        f"{{% for key, value in {items} %}}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{text}{{% endfor %}}"
    )


def if_calls(text):
    return "{% if m.tool_calls %}" + text + "{% endif %}"


def chat(assistant, *, start="{{ tools | tojson if tools }}", check="", opening=""):
    """Return a template with turns like ChatML's, and this text for the assistant's messages."""
    source = (
        "{% set state = namespace(wants_user=true) %}" + start + "{% for m in messages %}" + check
        + "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}" + assistant
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would trim those beside a tag.


SOURCES = {
    "JSON in tags": chat(
        _THOUGHT + "{{ m.content }}" + each_call("<use>\n{{ f | tojson }}\n</use>", "\n")
    ),
    "a JSON list with ids": chat(
        "{{ m.content if not m.tool_calls }}"
        + if_calls(
            "[USE]["
            + each_call(
                "{% if c.id | length != 9 %}" + _NO + "{% endif %}"
                '{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}',
                ", ",
            )
            + "]"
        ),
        check=_ALTERNATE + "{% if m.role == 'system' and messages[-1].role != 'user' %}"
        "{% continue %}{% endif %}",
    ),
    "bare JSON": chat(
        "{{ m.content if not m.tool_calls }}"
        + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        check=_ONE_CALL,
    ),
    "the name before the JSON": chat(
        "{% if not (m.content or m.tool_calls) %}" + _NO + "{% endif %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[MUSE]' + part.thinking + '[/MUSE]' if part.type == 'thinking' else part.text }}"
        "{% endfor %}{% endif %}" + each_call("[USE]{{ f.name }}[WITH]{{ f.arguments | tojson }}"),
        check=_SYSTEM_ONLY_FIRST + _ALTERNATE,
    ),
    "counted calls, with arguments as text": chat(
        "{{ m.content }}"
        + if_calls(
            "<|uses|>"
            + each_call("<|use|>fn.{{ f.name }}:{{ loop.index0 }}{{ '<|with|>' + f.arguments }}")
            + "<|used|>"
        ),
    ),
    "a tag for each parameter": chat(
        "<muse>\n{{ m.reasoning_content }}\n</muse>\n\n{{ m.content }}"
        + each_call(
            "<use>\n<tool={{ f.name }}>\n"
            + each_argument("<arg={{ key }}>\n" + _RAW_VALUE + "\n</arg>\n")
            + "</tool>\n</use>",
            "\n",
        ),
        check=_SYSTEM_ONLY_FIRST,
        opening="<muse>\n{{ '\\n</muse>\\n\\n' if enable_thinking is false }}",
    ),
    "tags that state a type": chat(
        "{{ m.content }}"
        + each_call(
            '<use tool="{{ f.name }}">'
            + each_argument(
                '<arg key="{{ key }}" text="{{ (value is string) | tojson }}">'
                + _RAW_VALUE
                + "</arg>"
            )
            + "</use>"
        )
    ),
    "nested tags": chat(
        "{{ m.content }}" + each_call("<use>{{ f.name }}|{{ xml(f.arguments) }}|</use>"),
        start="{% macro xml(it) %}{% if it is mapping %}"
        + each_argument("~<{{ key }}>{{ xml(value) }}~</{{ key }}>", items="it | items")
        + "{% elif it is string %}{{ it }}{% elif it is sequence %}"
        "{% for each in it %}~<li>{{ xml(each) }}~</li>{% endfor %}"
        "{% else %}{{ it | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}",
    ),
    "Python": chat(
        "{{ m.content }}"
        + if_calls(
            "<|use|>["
            + each_call(
                "{{ f.name }}(" + each_argument("{{ key }}={{ '%r' % (value,) }}", ", ") + ")", ", "
            )
            + "]<|used|>"
        )
    ),
    "its own quotes": chat(
        if_calls(_THOUGHT)
        + "{{ m.content }}"
        + each_call("<|use>run:{{ f.name }}{{ write(f.arguments) }}<use|>"),
        start="{% macro write(it) %}{% if it is mapping %}{{ '{' }}"
        + each_argument("{{ key }}:{{ write(value) }}", ",", "it | dictsort")
        + "{{ '}' }}{% elif it is string %}<|q|>{{ it }}<|q|>{% elif it is sequence %}"
        "[{% for each in it %}{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ it | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}",
    ),
    "a framed answer": chat(
        _THOUGHT
        + "{% if not m.tool_calls %}<|say|>{{ m.content }}<|said|>{% endif %}"
        + each_call('<|use|>{"{{ f.name }}": {{ f.arguments | tojson }}}<|used|>'),
        check="{% if m.role == 'tool' and not loop.previtem %}" + _NO + "{% endif %}",
    ),
    "channels": (
        "Effort: {{ reasoning_effort or 'medium' }}.{{ tools | tojson if tools }}"
        "{% for m in messages %}{% if m.role != 'assistant' %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% endif %}{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "tools but no calls": chat(
        "{{ m.content }}",
        start="{% if tools %}Reply with <|tool_call|> and a list. {{ tools }}{% endif %}",
    ),
    "calls but no tools": chat(
        "{{ m.content }}" + each_call("<use>{{ f.name }}:\n{{ f.arguments | tojson }}</use>"),
        start="",
    ),
    "nothing of tools": chat(
        "{{ m.content }}",
        start="",
        check="{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}" + _NO + "{% endif %}",
    ),
}


@functools.cache
def template(kind):
    return ChatTemplate(SOURCES[kind], {}, ["<|im_end|>"])


def format_of(kind):
    return template(kind).reply_format
