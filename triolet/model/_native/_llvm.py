"""Lets kernels call operations that are written in LLVM's own instructions.

An operation is a Python function that emits instructions while a kernel is being compiled. The
other modules of this folder are made of such operations, and all of the project's LLVM is in them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16
"""A vector has this many lanes of 32 bits on every CPU.

LLVM makes it one register of AVX-512, two of AVX2 or four of NEON.
"""

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class Registers(types.Type):  # type: ignore[misc]
    """The Numba type of a vector, or of a tile, which has a vector for each row and panel."""

    def __init__(self, rows: int = 0, panels: int = 0) -> None:
        super().__init__(f"tile{rows}x{panels}" if rows else "vector")
        self.llvm = ir.ArrayType(FLOATS, rows * panels) if rows else FLOATS
        self.panels = panels
        self.cells = [(row, panel) for row in range(rows) for panel in range(panels)]


register_model(Registers)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
VECTOR = Registers()


class Emitter:
    """An IR builder that also knows an operation's arguments, and their Numba types."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, kinds, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def invoke(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    def call_kernel(self, function: Any, kinds: Any, values: Any) -> None:
        callee = numba.typeof(function)
        signature = callee.get_call_type(self.context.typing_context, kinds, {})
        self.context.get_function(callee, signature)(self.builder, values)

    def pointer(self, argument: int, element: Any, *, rows: Any = 0, index: Any = None) -> Any:
        """Where ``array[index]`` is, or *rows* below it, for an argument and the one after it."""
        kind, array = self.kinds[argument], self.values[argument]
        index = self.values[argument + 1] if index is None else index
        index = [index] if index.type == I64 else cgutils.unpack_tuple(self.builder, index)
        index[0] = self.add(index[0], I64(rows) if isinstance(rows, int) else rows)
        array = self.context.make_array(kind)(self.context, self.builder, array)
        found = cgutils.get_item_pointer(self.context, self.builder, kind, array, index)
        return self.bitcast(found, element.as_pointer())

    @contextlib.contextmanager
    def count(self, start: Any, end: Any, step: int) -> Iterator[Any]:
        """Emit a loop over a range, whose body LLVM is not to repeat, and give its counter."""
        with cgutils.for_range_slice(self.builder, start, end, I64(step)) as (counter, _):
            yield counter
            body = self.block
        # LLVM knows a loop's hints by a node that names itself first.
        hint = self.module.add_metadata(
            [ir.MetaDataString(self.module, "llvm.loop.unroll.disable")]
        )
        loop = ir.MDValue(self.module, [hint], name=str(len(self.module.metadata)))
        loop.operands = loop, hint
        body.terminator.set_metadata("llvm.loop", loop)

    def prefetch(self, place: Any, cache: int) -> None:
        """Start to fetch a line into that level of the CPU's cache."""
        place = self.bitcast(place, I8.as_pointer())
        self.invoke("llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(4 - cache), I32(1))

    def spread(self, scalar: Any) -> Any:
        vector = self.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.shuffle_vector(vector, vector, WORDS(None))

    def pick(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def swap(self, vector: Any, bit: int) -> Any:
        """Exchange the lanes whose numbers differ in just that bit."""
        return self.pick(vector, vector, [lane ^ bit for lane in range(LANES)])

    def split(self, vector: Any, lanes: int) -> list[Any]:
        """Cut a vector into the registers of a CPU whose own have so many lanes."""
        return [self.pick(vector, vector, range(i, i + lanes)) for i in range(0, LANES, lanes)]

    def join(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.pick(parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)]
        return parts[0]

    def all_as(self, kind: Any, values: Any) -> list[Any]:
        return [self.bitcast(value, kind) for value in values]

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while (n := vector.type.count) > 1:
            low, high = range(n // 2), range(n // 2, n)
            vector = combine(self.pick(vector, vector, low), self.pick(vector, vector, high))
        return self.extract_element(vector, I32(0))

    def fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.invoke("llvm.fmuladd.v16f32", FLOATS, x, y, z)

    def larger(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(emitter, *values)`` callable from kernels, with a result of the given type.

    A number in place of the type stands for that of an argument.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                value = emit(Emitter(context, builder, kinds, values), *values)
                return context.get_dummy_value() if result is types.none else value

            kind = kinds[result] if isinstance(result, int) else result
            return kind(types.StarArgTuple.from_types(kinds)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return decorate


def words_of(number: int) -> Any:
    return WORDS([number] * LANES)


@operation(types.none)
def call_at(b: Any, address: Any, *args: Any) -> None:
    """Call a kernel that was compiled by itself, for arguments of just these types."""
    convention, kinds = b.context.call_conv, b.kinds[1:]
    pointer = b.inttoptr(address, convention.get_function_type(types.none, kinds).as_pointer())
    convention.call_function(b.builder, pointer, types.none, kinds, args)
