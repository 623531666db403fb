"""The tables and buffers that the kernels work on. Sizes are data, so no model is compiled in.

A *row* is one token of a step. The rows that are still wanted are listed in ``live``, and a row's
index in that list is its *slot* in the inputs and outputs of products.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends.cpu._team import Board
from triolet.model._backends.cpu.formats._bfloat16 import FloatInputs
from triolet.model._backends.cpu.formats._int8 import Int8Inputs
from triolet.model._backends.cpu.formats._levels import LevelInputs
from triolet.model._backends.cpu.formats._panels import Floats, Words
from triolet.model._backends.cpu.sublayers._attention import AttentionScratch

NOTHING = -1
"""This stands in a table for the index of something that is not there, such as a bias."""


class Op(enum.IntEnum):
    """What a phase does. Those that end with a row of floats encode it for the next product."""

    EMBED = enum.auto()  # Start the residual stream, and norm it.
    EMBED_LAYERS = enum.auto()  # Finish the embeddings for the layers.
    MULTIPLY = enum.auto()
    ADD_AND_NORM = enum.auto()  # Add a sublayer's result to the stream, and norm the sum.
    NORM = enum.auto()  # Norm the stream once more, for another product.
    ACTIVATE = enum.auto()
    LOGITS = enum.auto()
    END = enum.auto()

    STORE = enum.auto()  # Turn queries and keys, and put keys and values in the pool.
    ATTEND = enum.auto()
    RECUR = enum.auto()
    SETTLE = enum.auto()  # Recur again, over the accepted part of the last step's drafts.
    ENCODE = enum.auto()  # Pass on the results of a mixer's heads.

    ROUTE = enum.auto()  # Choose each row's experts.
    SPREAD = enum.auto()  # Give the row to each of them.
    MULTIPLY_EXPERTS = enum.auto()
    ACTIVATE_EXPERTS = enum.auto()
    COMBINE = enum.auto()  # Add up their results.


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields: list[tuple[str, type]] = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()])


def make_table(kind: np.dtype[np.void], records: Iterable[Mapping[str, float]]) -> NDArray[Any]:
    """Make an array of records. A field that one leaves out is `NOTHING`."""
    names = kind.names or ()
    return np.array([tuple(it.get(name, NOTHING) for name in names) for it in records], kind)


HEADER = _record(
    "vocab_size hidden_size embedding head block_words blocks_per_state pool num_blocks "
    "left num_spans blocks blocks_length num_draws num_live num_runs num_parts num_jobs",
    floats="embedding_scale update_scale logit_cap",
)
"""The model as a whole, and the current step.

``embedding`` and ``head`` are indices of products. ``pool``, ``left`` and ``blocks`` are addresses.
``num_parts`` is the number of work items among which a KV head's query heads are divided.
"""

PHASE = _record(
    "op kernel product sublayer size norm update_norm stream_scale keeps_only_draws", floats="scale"
)
"""One phase of the forward pass, with indices into the other tables.

``kernel`` is the address of its code, for phases that few models have. ``product`` is the one that
the phase computes, or makes *size* inputs of. ``sublayer`` is an index into the table of that
sublayer's kind. ``update_norm`` applies to what is added to the stream, and then ``stream_scale``
and ``norm`` to the sum.
"""

PRODUCT = _record("first_matrix end_matrix outputs inputs bias")
"""A weight's range of matrices, its padded shape, and its first bias.

Experts have a product each, and those of one weight follow each other.
"""

MATRIX = _record("column outputs start lines unpack_row encode copy_row multiply_strip")
"""Those outputs of a product, from ``column`` on, whose weights have one format.

``start`` is its first word, and ``lines`` the length of a panel. The rest are kernels' addresses.
"""

NORM = _record("start size", floats="epsilon")

ATTENTION = _record(
    "num_heads num_kv_heads num_stored_heads head_dim window rope query_norm key_norm value_norm "
    "sinks is_gated growth_period offset head_words",
    floats="scale growth_rate",
)
"""One layer's attention. Its KV heads follow each other from word ``offset`` of a block.

It stores all of them, or none if they are another layer's.
"""

NET = _record(
    "num_heads num_key_heads key_dim value_dim num_taps keys_at values_at num_channels norm "
    "first_head"
)
"""One layer's DeltaNet, with how a head's channels are laid out. Its heads follow each other."""

NET_HEAD = _record(
    "matrix_block matrix_offset recent_block recent_offset key_head", floats="rate rate_bias"
)
"""One head of a DeltaNet, with where in a state its matrix and its recent inputs are."""

MLP = _record("size embedding", floats="gate_linear gate_cubic limit")
"""One MLP. All activations are ``x * sigmoid(gate_linear * x + gate_cubic * x**3)``.

If ``embedding`` is there, the gated values start at that place in the row's layer embeddings.
"""

MIXTURE = _record(
    "num_experts num_chosen normalizes expert_scales mlp input_norm sum_norm "
    "has_shared weighs_shared shared_norm"
)
"""One layer's experts."""

ROPE = np.dtype([("scale", np.float32), ("num_pairs", np.int32)])

ROW = _record("token position span first_block state is_last draw draft time top left embedding")
"""One token of the step.

``first_block`` and ``state`` are places in the step's list of blocks. ``draw`` is its row of the
logits, and ``draft`` its number among the step's drafted tokens. Either may be `NOTHING`.
``time``, ``top`` and ``left`` are what the axes of a RoPE add to its position. ``embedding`` is the
address of one that an image gives it, or 0.
"""

RUN = _record("first end slot")
"""Neighbouring rows of a span that a mixer takes together, and the last slot that the first had."""


class Inputs(NamedTuple):
    """The inputs of the next product. An encoding that no format of the model takes has no rows."""

    floats: FloatInputs
    int8: Int8Inputs
    levels: LevelInputs


class Routing(NamedTuple):
    """The working memory of experts. Each pair of a row and one of its experts has a *place*."""

    chosen: NDArray[np.int64]  # [slots, chosen]
    shares: Floats  # [slots, chosen + 1]: the experts' weights, and then the shared one's.
    places: NDArray[np.int64]  # [slots, chosen]
    next_places: NDArray[np.int64]  # [experts]
    jobs: NDArray[np.int64]  # Each has an expert, and the first and the end of some of its places.
    inputs: Inputs
    out: Floats  # [places, outputs]


class Recurrence(NamedTuple):
    """The tables and the working memory of DeltaNets."""

    nets: NDArray[Any]
    heads: NDArray[Any]
    taps: Floats  # [heads, taps, channels]: the convolution's weights.
    drafts: Floats  # [nets, drafted rows, outputs]: projections that may have to be settled.
    channels: Floats  # [members, rows + taps, channels]
    gates: Floats  # [members, rows, 2]: how much of the matrix stays, and how strongly it learns.
    spare: Floats  # [members, a strip of a matrix]: drafted tokens change this in place of a state.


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
    mixtures: NDArray[Any]
    ropes: NDArray[Any]
    weights: Words
    biases: Floats
    vectors: Floats  # The norms' weights, and the parameters.
    frequencies: Floats  # [ropes, pairs]
    axes: NDArray[np.int64]  # [ropes, pairs]: each pair's axis, or `NOTHING`.
    # The step.
    rows: NDArray[Any]
    live: NDArray[np.int64]
    runs: NDArray[Any]
    hidden: Floats  # [rows, hidden_size]: the residual stream.
    layer_embeddings: Floats
    turns: Floats  # [rows, ropes, 2 * pairs]: cosines and sines for RoPE.
    heads: Floats  # [rows, heads * head_dim]: queries and later the results, and then any gates.
    inputs: Inputs
    out: Floats  # [slots, outputs]
    logits: Floats  # [draws, vocabulary]
    scratch: AttentionScratch
    routing: Routing
    recurrence: Recurrence
