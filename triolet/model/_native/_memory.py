"""Memory that kernels share with other threads, or know only by its address."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from triolet.model._native._jit import CPU_FEATURES
from triolet.model._native._llvm import I32, I64, operation


@operation(types.int64)
def atomic_load(b: Any, array: Any, index: Any) -> Any:
    return b.load_atomic(b.pointer(0, I64), "acquire", 8)


@operation(types.none)
def atomic_store(b: Any, array: Any, index: Any, value: Any) -> None:
    b.store_atomic(value, b.pointer(0, I64), "release", 8)


@operation(types.int64)
def atomic_add(b: Any, array: Any, index: Any, amount: Any) -> Any:
    """Returns the value from before."""
    return b.atomic_rmw("add", b.pointer(0, I64), amount, "acq_rel")


@operation(types.none)
def pause(b: Any) -> None:
    """Tell the CPU that this loop is only waiting."""
    if "sse2" in CPU_FEATURES:
        b.invoke("llvm.x86.sse2.pause", ir.VoidType())
    elif "neon" in CPU_FEATURES:
        b.invoke("llvm.aarch64.isb", ir.VoidType(), I32(15))


@operation(types.int64)
def address(b: Any, buffer: Any) -> Any:
    return b.ptrtoint(b.context.make_array(b.kinds[0])(b.context, b.builder, buffer).data, I64)


def _make_array(b: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    array = b.context.make_array(kind)(b.context, b.builder)
    data, size = b.inttoptr(address, array.data.type), I64(kind.dtype.bitwidth // 8)
    strides = [functools.reduce(b.mul, shape[axis + 1 :], size) for axis in range(kind.ndim)]
    b.context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
    )
    return array._getvalue()


def _array_at(kind: Any) -> Any:
    @operation(kind)
    def array_at(b: Any, address: Any, length: Any) -> Any:
        return _make_array(b, kind, address, [length])

    return array_at


bytes_at, words_at, floats_at = (
    _array_at(it[::1]) for it in (types.uint8, types.int32, types.float32)
)
"""An array of a given length at an address. Someone else must keep the memory alive."""


def stack_floats(num_rows: int, num_columns: int) -> Any:
    """Make an operation that gives a kernel a table of its own, aligned as a vector is."""
    kind = types.float32[:, ::1]

    @operation(kind)
    def allocate(b: Any) -> Any:
        memory = cgutils.alloca_once(b.builder, ir.FloatType(), num_rows * num_columns)
        memory.align = 64
        return _make_array(b, kind, b.ptrtoint(memory, I64), [I64(num_rows), I64(num_columns)])

    return allocate
