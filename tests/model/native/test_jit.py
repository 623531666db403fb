"""Compiling kernels, and the cache of their machine code."""

import ast
import importlib
import logging
import os
import types
from pathlib import Path

import pytest

from tests import ROOT
from triolet.model._native import _jit


def double(x):
    return 2 * x


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Moves the kernel cache. Gives a function that forgets what this process has compiled."""

    def restart():
        for name in "_compile", "_announce", "_root":
            fresh = _jit.functools.cache(getattr(_jit, name).__wrapped__)
            monkeypatch.setattr(_jit, name, fresh)

    monkeypatch.setattr(_jit.numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    restart()
    return restart


def test_only_the_first_start_compiles_and_says_so(restart, caplog):
    caplog.set_level(logging.INFO, "triolet")
    for is_first in True, False:
        assert _jit.is_cached(double, 1) != is_first
        assert _jit.compiled(double, 1)(4) == 8
        assert ("compiling" in caplog.text) == is_first
        restart()
        caplog.clear()


def zero_the_code(file):
    """The file still unpickles, so without a check this would be executed."""
    data = bytearray(file.read_bytes())
    start = data.index(b"\x7fELF") + 64
    data[start : start + 256] = bytes(256)
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbc", zero_the_code),
        ("*.nbc", lambda file: os.truncate(file, 100)),
        ("*.nbc", os.unlink),
        ("*.nbi", lambda file: os.truncate(file, 30)),
        ("sha256", lambda file: os.truncate(file, 0)),
    ],
)
def test_a_damaged_kernel_is_compiled_and_kept_again(restart, tmp_path, caplog, pattern, damage):
    _jit.compiled(double, 1)
    [file] = tmp_path.rglob(pattern)
    damage(file)
    restart()
    assert not _jit.is_cached(double, 1)
    assert _jit.compiled(double, 1)(4) == 8
    assert "is damaged, and is discarded" in caplog.text
    restart()
    caplog.clear()
    assert _jit.is_cached(double, 1)
    assert _jit.compiled(double, 1)(4) == 8
    assert not caplog.text


def test_kernels_compile_with_nowhere_to_keep_them(restart, tmp_path, monkeypatch, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    monkeypatch.setattr(_jit.tempfile, "tempdir", str(tmp_path / "cache"))
    assert _jit.compiled(double, 1)(4) == 8
    assert "NUMBA_CACHE_DIR" in caplog.text


def imports_of(path):
    """Yield each module of ours that a file imports a name from, with that name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("triolet"):
            yield from ((importlib.import_module(node.module), each.name) for each in node.names)


def files_behind(module, name):
    """Yield the files that a name comes through, if it is one that Numba could compile in."""
    if not hasattr(module, name):
        importlib.import_module(f"{module.__name__}.{name}")
    value, path = getattr(module, name), Path(module.__file__)
    if isinstance(value, types.ModuleType):
        yield Path(value.__file__)
    elif not isinstance(value, type | types.FunctionType):  # A kernel, or a constant.
        yield path
        for origin, imported in imports_of(path):
            if imported == name:
                yield from files_behind(origin, name)


def test_the_caches_key_covers_every_file_that_is_compiled_in():
    """Otherwise a change to such a file would leave users running the old machine code."""
    needed = set()
    for path in (ROOT / "triolet").rglob("*.py"):
        if "\nfrom triolet.model._native" in path.read_text():
            needed.add(path)
            needed.update(file for each in imports_of(path) for file in files_behind(*each))
    assert {"_steps.py", "_int8.py", "_draws.py", "_packing.py"} <= {path.name for path in needed}
    assert needed <= set(_jit.source_files())


def test_a_change_in_any_of_those_files_changes_the_key(tmp_path, monkeypatch):
    files = [tmp_path / "a.py", tmp_path / "b.py"]
    monkeypatch.setattr(_jit, "source_files", lambda: files)
    keys = set()
    for contents in ("1", "1"), ("2", "1"), ("1", "2"):
        for file, content in zip(files, contents, strict=True):
            file.write_text(content)
        keys.add(_jit._hash_sources.__wrapped__())
    assert len(keys) == 3
