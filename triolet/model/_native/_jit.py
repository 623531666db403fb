"""Compiles kernels with Numba, and keeps the machine code on disk for the next start."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba.core.registry import cpu_target

from triolet._system._cpu import has_arm_dot_products

_logger = logging.getLogger("triolet")
_F = TypeVar("_F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts; nor do they raise.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_, _, _FEATURES = _TARGET = cpu_target.target_context.codegen().magic_tuple()

_CHECKSUM = "sha256"
_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    "_protocol/**/*.py",
    "model/_backends/_backend.py",
    "model/_backends/cpu/**/*.py",
    "model/_native/**/*.py",
    "model/_sampling/**/*.py",
)

CPU_FEATURES = {name[1:] for name in _FEATURES.split(",") if name.startswith("+")}
"""What kernels may use: this CPU's features, or those in ``NUMBA_CPU_FEATURES``."""

UNLISTED_FEATURES: frozenset[str] = frozenset()
"""Those of the features that LLVM did not list. They make kernels faster, and change no result."""

if "neon" in CPU_FEATURES and numba.config.CPU_FEATURES is None and has_arm_dot_products():
    UNLISTED_FEATURES = frozenset({"dotprod"} - CPU_FEATURES)
    CPU_FEATURES |= UNLISTED_FEATURES
if "dotprod" in CPU_FEATURES:
    binding.initialize_native_asmparser()  # Kernels give that instruction as assembly text.


def kernel(function: _F) -> _F:
    """Mark a function that only compiled code calls."""
    return cast(_F, numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function))


def inline(function: _F) -> _F:
    """Mark a kernel that is too small, or too hot, to be worth a call."""
    return cast(_F, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))


def spliced(function: _F) -> _F:
    """Mark a large kernel with one caller. Every level of calls compiles all below it again."""
    return cast(_F, numba.njit(**_OPTIONS, inline="always")(function))


def compiled(function: _F, *examples: object) -> _F:
    """Return *function* as machine code that runs without the GIL.

    It must be called with arguments of just the types of *examples*: for speed, nothing checks.
    """
    return cast(_F, _compile(function, tuple(map(numba.typeof, examples))).entry_point)


def address_of(function: Callable[..., None], *examples: object) -> int:
    """Compile *function* by itself, and return the address at which kernels can `call_at` it."""
    result = _compile(function, tuple(map(numba.typeof, examples)))
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def is_cached(function: Callable[..., Any], *examples: object) -> bool:
    """Whether `compiled` would find its result on disk."""
    folder = _folder(function, tuple(map(numba.typeof, examples)))
    return folder is not None and _is_intact(folder)


@functools.cache
def _compile(function: Callable[..., Any], signature: tuple[object, ...]) -> Any:
    """Return Numba's record of the machine code, which lives for as long as the record does."""
    folder = _folder(function, signature)
    if folder is None:
        _announce()
    else:
        if not _is_intact(folder):
            if (folder / _CHECKSUM).exists():
                _logger.warning("the compiled kernel in %s is damaged, and is discarded", folder)
            shutil.rmtree(folder, ignore_errors=True)
            _announce()
        dispatcher = numba.njit(**_OPTIONS)(function)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
            dispatcher.compile(signature)
            if dispatcher.stats.cache_misses:
                (folder / _CHECKSUM).write_bytes(_checksum(folder))
            return dispatcher.overloads[signature]
        except numba.NumbaError:
            raise
        except Exception as error:  # A full disk, or whatever unpickling raises.
            _logger.warning("discarding the kernel cache in %s: %r", folder, error)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            numba.config.CACHE_DIR = usual
    return numba.njit(signature, **_OPTIONS)(function).overloads[signature]


def _is_intact(folder: Path) -> bool:
    """Say whether Numba's files are as it wrote them. It would run damaged code without a check."""
    try:
        expected = (folder / _CHECKSUM).read_bytes()
        return any(folder.glob("*/*.nbc")) and _checksum(folder) == expected
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*/*.nb[ci]")):  # The code, and the index that leads to it.
        digest.update(path.read_bytes())
    return digest.digest()


@functools.cache
def _announce() -> None:
    _logger.info("compiling kernels for this CPU; later starts of this model skip this")


def _folder(function: Callable[..., Any], signature: tuple[object, ...]) -> Path | None:
    """Return a folder for just this code.

    Numba's own key misses a change in a function that another file calls, and its index of
    several signatures is not safe for two processes. Each file is written atomically.
    """
    root = _root()
    if root is None:
        return None
    facts = _hash_sources(), sorted(CPU_FEATURES), function.__module__, signature
    key = hashlib.sha256(repr(facts).encode())
    return root / f"{function.__name__}-{key.hexdigest()[:16]}"


def source_files() -> list[Path]:
    """Return every file whose code or constants may be compiled into a kernel."""
    return sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))


@functools.cache
def _hash_sources() -> str:
    digest = hashlib.sha256(repr((_TARGET, numba.__version__, sys.version, _PACKAGE)).encode())
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _root() -> Path | None:
    """Return the first folder that is ours alone to write, since what it holds will be executed."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for parent in numba.config.CACHE_DIR or home, tempfile.gettempdir():
        root = Path(parent, f"triolet-kernels-{os.getuid()}")
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.lstat().st_uid == os.getuid() and os.access(root, os.W_OK):
                return root
        except OSError:
            continue
    _logger.warning("no folder to keep compiled kernels in; set NUMBA_CACHE_DIR to start faster")
    return None
