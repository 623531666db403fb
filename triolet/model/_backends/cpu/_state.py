"""The tables and buffers that the kernels work on. Sizes are data, so no model is compiled in.

A *row* is one token of a step. The rows that are still wanted are listed in ``live``, and a row's
index in that list is its *slot* in the inputs and outputs of products.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends.cpu._attention import AttentionScratch
from triolet.model._backends.cpu._team import Board
from triolet.model._backends.cpu.formats._bfloat16 import FloatInputs
from triolet.model._backends.cpu.formats._int8 import Int8Inputs
from triolet.model._backends.cpu.formats._levels import LevelInputs
from triolet.model._backends.cpu.formats._panels import Floats, Words

NOTHING = -1
"""This stands in a table for the index of something that is not there, such as a bias."""


class Op(enum.IntEnum):
    """What a phase does. Those that end with a row of floats encode it for the next product."""

    EMBED = enum.auto()  # Start the residual stream, and norm it.
    MULTIPLY = enum.auto()
    STORE = enum.auto()  # Turn queries and keys, and put keys and values in the pool.
    ATTEND = enum.auto()
    ENCODE = enum.auto()  # Pass on what the queries attended to.
    ACTIVATE = enum.auto()
    ADD_AND_NORM = enum.auto()  # Add a sublayer's result to the stream, and norm the sum.
    LOGITS = enum.auto()


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields: list[tuple[str, type]] = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()])


HEADER = _record(
    "vocab_size hidden_size embedding head block_words pool num_blocks "
    "left num_spans blocks blocks_length num_draws num_live num_runs num_parts",
    floats="embedding_scale",
)
"""The model as a whole, and the current step.

``embedding`` and ``head`` are indices of products. ``pool``, ``left`` and ``blocks`` are addresses.
``num_parts`` is the number of work items among which a KV head's query heads are divided.
"""

PHASE = _record("op product sublayer norm update_norm")
"""One phase of the forward pass, with indices into the other tables.

``product`` is the one that the phase computes, or makes the inputs of. ``sublayer`` is an index
into the table of that sublayer's kind. ``update_norm`` applies to what is added to the stream, and
``norm`` to the sum.
"""

PRODUCT = _record("first_matrix end_matrix outputs inputs bias")
"""A weight's range of matrices, its padded shape, and its first bias."""

MATRIX = _record("column outputs start lines unpack_row encode multiply_strip")
"""Those outputs of a product, from ``column`` on, whose weights have one format.

``start`` is its first word, and ``lines`` the length of a panel. The rest are kernels' addresses.
"""

NORM = _record("start size", floats="epsilon")

ATTENTION = _record(
    "num_heads num_kv_heads head_dim window rope query_norm key_norm offset head_words is_last",
    floats="scale",
)
"""One layer's attention. Its KV heads follow each other from word ``offset`` of a block."""

MLP = _record("size", floats="gate_linear gate_cubic")
"""One layer's MLP. Both activations are ``x * sigmoid(gate_linear * x + gate_cubic * x**3)``."""

ROPE = np.dtype([("scale", np.float32), ("num_pairs", np.int32)])

ROW = _record("token position span first_block is_last draw")
"""One token of the step. ``draw`` is its row of the logits, or `NOTHING`."""


class Inputs(NamedTuple):
    """The inputs of the next product. An encoding that no format of the model takes has no rows."""

    floats: FloatInputs
    int8: Int8Inputs
    levels: LevelInputs


class KernelState(NamedTuple):
    """Holds all that the kernels use, so that a step is one call with few arguments."""

    header: NDArray[Any]  # It has one HEADER.
    board: Board
    # The model.
    phases: NDArray[Any]
    products: NDArray[Any]
    matrices: NDArray[Any]
    norms: NDArray[Any]
    attentions: NDArray[Any]
    mlps: NDArray[Any]
    ropes: NDArray[Any]
    weights: Words
    biases: Floats
    norm_weights: Floats
    frequencies: Floats  # [ropes, pairs]
    # The step.
    rows: NDArray[Any]
    live: NDArray[np.int64]
    runs: NDArray[np.int64]  # Each has the first and the end of some rows that attend together.
    hidden: Floats  # [rows, hidden_size]: the residual stream.
    turns: Floats  # [rows, ropes, 2 * pairs]: cosines and sines for RoPE.
    heads: Floats  # [rows, heads * head_dim]: queries, and then what they attended to.
    inputs: Inputs
    out: Floats  # [slots, outputs]
    logits: Floats  # [draws, vocabulary]
    scratch: AttentionScratch
