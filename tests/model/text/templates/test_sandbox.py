import gc
import json

import pytest

from triolet._protocol import UNLIMITED
from triolet.model._text.templates._sandbox import compile_template, render


@pytest.mark.parametrize("size", [1, 5000])
def test_tojson_writes_small_and_large_values_alike(size):
    value = {"b": ["<é>", None, 1.5] * size, "a": {}}
    template = compile_template("{{ x | tojson(separators=(',', ':'), sort_keys=true) }}", {})
    expected = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    assert render(template, {"x": value}, UNLIMITED) == expected


def test_a_history_of_calls_leaves_nothing_for_the_collector():
    template = compile_template("{% for call in calls %}{{ call | tojson }}{% endfor %}", {})
    gc.collect()
    gc.disable()
    try:
        render(template, {"calls": [{"name": "f", "arguments": {"a": [1]}}] * 500}, UNLIMITED)
        assert gc.collect() < 500
    finally:
        gc.enable()
