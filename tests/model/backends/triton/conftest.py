import functools
import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="package", autouse=True)
def quicker_interpreter():
    """Spare Triton's interpreter two chores that take most of its time and change no result.

    It lists the language's functions again at each call within a kernel, and it checks every
    operation on integers for an overflow that it then doesn't report.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    @functools.cache
    def list_builtins(owner):
        return [name for name, each in inspect.getmembers(owner) if tl.core.is_builtin(each)]

    quick = SimpleNamespace(**vars(inspect))
    quick.getmembers = lambda owner: [(name, getattr(owner, name)) for name in list_builtins(owner)]
    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "inspect", quick)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    from tests.model.backends.triton.models import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("small"), "llama3", num_key_value_heads=1)


@pytest.fixture(scope="session")
def hybrid_checkpoint(tmp_path_factory):
    from tests.model.backends.triton.models import SMALL_HYBRID, save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3.5", **SMALL_HYBRID)
