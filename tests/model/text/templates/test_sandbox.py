import gc
import json
import weakref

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


def test_json_that_is_stopped_half_way_does_not_keep_its_value_in_a_cycle():
    class Leaving:
        pauses = iter(range(50))

        def reserve(self, size):
            pass

        def pause(self):
            if next(self.pauses, None) is None:
                raise TimeoutError

    class Watched(list):
        pass

    template, value = compile_template("{{ it | tojson(indent=4) }}", {}), Watched(range(999))
    watch = weakref.ref(value)
    gc.disable()
    try:
        with pytest.raises(TimeoutError):
            render(template, {"it": [value]}, Leaving())
        del value
        assert watch() is None
    finally:
        gc.enable()
