"""The bridges offer all that the Trio API does."""

import asyncio
import inspect
import subprocess
import sys

import pytest

import triolet
from tests.bridge.fakes import open_for_sync
from tests.checkpoints import REAL_MODEL


def public_names(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    signature = inspect.signature(function)
    return [(each.name, each.kind, each.default) for each in signature.parameters.values()]


@pytest.mark.parametrize("bridge", [triolet.asyncio, triolet.sync])
def test_every_method_and_attribute_is_there_with_the_same_parameters(bridge):
    """When this fails, add the new name to the class of that name in both bridges."""
    with open_for_sync() as runtime, runtime.stream("Hi") as stream:
        originals = runtime._target, stream._target, runtime.conversation()._target
    for original in originals:
        kind = getattr(bridge, type(original).__name__)
        assert public_names(kind) == public_names(original)
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                theirs = getattr(type(original), name)
                assert parameters(method) == parameters(theirs), name
                is_async = inspect.iscoroutinefunction(theirs) and bridge is triolet.asyncio
                assert inspect.iscoroutinefunction(method) == is_async, name
    assert parameters(bridge.open_runtime) == parameters(triolet.open_runtime)


def test_the_trio_api_under_asyncio_points_to_the_bridge():
    async def main():
        async with triolet.open_runtime(REAL_MODEL):
            pass

    with pytest.raises(RuntimeError, match=r"use triolet\.asyncio\.open_runtime"):
        asyncio.run(main())


def test_importing_triolet_loads_no_bridge_and_no_schema_library():
    lazy = {"triolet.asyncio", "triolet.sync", "pydantic", "msgspec", "docstring_parser"}
    code = f"import sys, triolet; assert not {lazy} & set(sys.modules); triolet.sync.open_runtime"
    subprocess.run([sys.executable, "-c", code], check=True)
