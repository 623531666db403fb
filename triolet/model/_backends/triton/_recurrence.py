"""The Gated DeltaNet, over states that lie in scattered blocks.

A state is laid out as in the torch back end. A program goes through one run's rows in order, for a
part of the state that no other program touches, so the source and the target may be the same.
Prompts, decode rows and the accepted tokens of drafts all go through the same kernels.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from triolet.model._backends.torch._weights import Weights
from triolet.model._backends.triton._batch import RUN_FIELDS, Batch
from triolet.model._backends.triton._rows import load_floats, load_norm
from triolet.model._spec._layers import DeltaNet

_MATRIX_TILE = 2048  # One warp keeps this many of a matrix's values in its registers.
_CONVOLVED_ROWS = 8
_NORMED_HEADS = 8


def advance(
    weights: Weights,
    net: DeltaNet,
    batch: Batch[Tensor],
    projected: Tensor,
    pool: Tensor,  # [blocks, floats]
    place: slice,  # Which of a state's blocks are this layer's.
) -> Tensor:
    """Store each run's new state, and return ``[rows, heads, value_dim]`` in float32.

    A row that is in no run gets anything.
    """
    num_runs, keys = len(batch.runs) // RUN_FIELDS, triton.next_power_of_2(net.key_dim)
    values = min(triton.next_power_of_2(net.value_dim), max(1, _MATRIX_TILE // keys))
    mixed = pool.new_empty(len(projected), net.num_channels)
    results = pool.new_empty(len(projected), net.num_heads, net.value_dim)
    common = projected, mixed, pool, batch.runs, batch.tables, place.start
    shapes = {
        "RUN_FIELDS": RUN_FIELDS,
        "BLOCK_STRIDE": pool.stride(0),
        "WIDTH": net.projection.outputs,
        "CHANNELS": net.num_channels,
        "KEY_HEADS": net.num_key_heads,
        "KEY_DIM": net.key_dim,
        "KEYS": keys,
    }
    _convolve[(num_runs, triton.cdiv(net.num_channels, net.key_dim))](
        *(*common, weights[net.convolution]),
        **shapes,
        RECENT_START=net.num_heads * net.key_dim * net.value_dim,
        PADDING_END=(place.stop - place.start) * pool.stride(0),
        TAPS=net.num_taps,
        RECENT=triton.next_power_of_2(net.num_taps),
        ROWS=_CONVOLVED_ROWS,
    )
    _recur[(num_runs, net.num_heads, triton.cdiv(net.value_dim, values))](
        *(*common, weights[net.log_rates], weights[net.rate_biases], results),
        **shapes,
        TAKES_TURNS=net.key_heads_take_turns,
        HEADS=net.num_heads,
        VALUE_DIM=net.value_dim,
        VALUES=values,
        num_warps=1,  # So that its sums need neither shared memory nor barriers.
    )
    return results


def norm_and_gate(weights: Weights, net: DeltaNet, results: Tensor, projected: Tensor) -> Tensor:
    """Turn what `advance` returned into the input of the layer's last product."""
    gated = projected.new_empty(len(projected), net.output.inputs)
    _norm_and_gate[(len(gated), triton.cdiv(net.num_heads, _NORMED_HEADS))](
        *(results, projected, *load_norm(weights, net.head_norm), gated),
        WIDTH=net.projection.outputs,
        CHANNELS=net.num_channels,
        HEADS=net.num_heads,
        VALUE_DIM=net.value_dim,
        MEMBERS=_NORMED_HEADS,
        DIMS=triton.next_power_of_2(net.value_dim),
    )
    return gated


@triton.jit
def _locate(pool, table, places, mask, BLOCK_STRIDE: tl.constexpr):
    """Return the addresses of some of a layer's values in a state, given the layer's blocks."""
    blocks = tl.load(table + places // BLOCK_STRIDE, mask, other=0)
    return pool + blocks.to(tl.int64) * BLOCK_STRIDE + places % BLOCK_STRIDE


@triton.jit
def _load_inputs(
    rows, mask, origins, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_STRIDE: tl.constexpr
):
    """Load the convolution's inputs. Negative rows come before the run, and are in its source."""
    inputs, pool, source, ends, has_source = origins
    is_remembered = mask & (rows < 0) & has_source
    remembered = _locate(pool, source, ends + rows * CHANNELS, is_remembered, BLOCK_STRIDE)
    new = tl.load(inputs + rows * WIDTH, mask & (rows >= 0), other=0.0).to(tl.float32)
    return new + tl.load(remembered, is_remembered, other=0.0)


@triton.jit(do_not_specialize=["first_block"])  # So that it is compiled once for all layers.
def _convolve(
    projected,
    mixed,
    pool,
    runs,
    tables,
    first_block,
    taps,
    RUN_FIELDS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    RECENT_START: tl.constexpr,
    PADDING_END: tl.constexpr,
    TAPS: tl.constexpr,
    RECENT: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program has KEY_DIM channels, which for queries and keys are one head."""
    run = runs + tl.program_id(0) * RUN_FIELDS
    first_row, num_rows, num_kept = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    if num_rows == 0:
        return
    has_source, source = tl.load(run + 3) > 0, tables + tl.load(run + 4) + first_block
    dims = tl.arange(0, KEYS)[None, :]
    channels = tl.program_id(1) * KEY_DIM + dims
    is_channel = (dims < KEY_DIM) & (channels < CHANNELS)
    inputs = projected + first_row * WIDTH + channels
    ends = RECENT_START + (TAPS - 1) * CHANNELS + channels  # Where row 0 would be in a state.
    origins = inputs, pool, source, ends, has_source

    for base in range(0, num_rows, ROWS):
        rows = base + tl.arange(0, ROWS)[:, None]
        inside = (rows < num_rows) & is_channel
        total = tl.full([ROWS, KEYS], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            x = _load_inputs(
                rows + (tap + 1 - TAPS), inside, origins, WIDTH, CHANNELS, BLOCK_STRIDE
            )
            total += x * tl.load(taps + channels * TAPS + tap, is_channel, other=0.0)
        total /= 1 + tl.exp(-total)
        if tl.program_id(1) < 2 * KEY_HEADS:
            total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
        tl.store(mixed + (first_row + rows) * CHANNELS + channels, total, inside)

    back = tl.arange(0, RECENT)[:, None] + (1 - TAPS)
    is_recent = (back < 0) & is_channel
    recent = _load_inputs(num_kept + back, is_recent, origins, WIDTH, CHANNELS, BLOCK_STRIDE)
    tl.debug_barrier()  # No thread may overwrite the source while another has yet to read it.
    target = tables + tl.load(run + 5) + first_block
    tl.store(
        _locate(pool, target, ends + back * CHANNELS, is_recent, BLOCK_STRIDE), recent, is_recent
    )

    # New blocks hold what another request left there, which must not reach a tier as padding.
    if ~has_source | (tl.load(source) != tl.load(target)):
        first = RECENT_START + (TAPS - 1) * CHANNELS + tl.program_id(1) * ROWS * KEYS
        for start in range(first, PADDING_END, tl.num_programs(1) * ROWS * KEYS):
            places = start + tl.arange(0, ROWS * KEYS)
            is_padding = places < PADDING_END
            tl.store(_locate(pool, target, places, is_padding, BLOCK_STRIDE), 0.0, is_padding)


@triton.jit(do_not_specialize=["first_block"])
def _recur(
    projected,
    mixed,
    pool,
    runs,
    tables,
    first_block,
    log_rates,
    rate_biases,
    results,
    RUN_FIELDS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TAKES_TURNS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A program has VALUES columns of one head's matrix. No column depends on another."""
    run, head = runs + tl.program_id(0) * RUN_FIELDS, tl.program_id(1)
    first_row, num_rows, num_kept = tl.load(run), tl.load(run + 1), tl.load(run + 2)
    if num_rows == 0:
        return
    keys = tl.arange(0, KEYS)[:, None]
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    inside = (keys < KEY_DIM) & (values < VALUE_DIM)
    places = (head * KEY_DIM + keys) * VALUE_DIM + values
    is_read, source = inside & (tl.load(run + 3) > 0), tables + tl.load(run + 4) + first_block
    matrix = tl.load(_locate(pool, source, places, is_read, BLOCK_STRIDE), is_read, other=0.0)

    key_head = head % KEY_HEADS if TAKES_TURNS else head // (HEADS // KEY_HEADS)
    queries = mixed + key_head * KEY_DIM + keys
    own_values = head * VALUE_DIM + values
    rate, rate_bias = tl.exp(tl.load(log_rates + head)), tl.load(rate_biases + head)
    for is_draft in tl.static_range(2):  # The state is stored between the two.
        start, end = (num_kept, num_rows) if is_draft else (0, num_kept)
        for row in range(first_row + start, first_row + end):
            query = tl.load(queries + row * CHANNELS, keys < KEY_DIM, other=0.0)
            key = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY_DIM, keys < KEY_DIM, other=0.0)
            first_value = mixed + row * CHANNELS + 2 * KEY_HEADS * KEY_DIM
            value = tl.load(first_value + own_values, values < VALUE_DIM, other=0.0)
            b = tl.load(projected + (row + 1) * WIDTH - 2 * HEADS + head).to(tl.float32)
            a = tl.load(projected + (row + 1) * WIDTH - HEADS + head).to(tl.float32) + rate_bias

            matrix *= tl.exp(-rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a))))
            matrix += key * ((value - tl.sum(key * matrix, 0)[None, :]) / (1 + tl.exp(-b)))
            result = tl.sum(query * matrix, 0)[None, :] * KEY_DIM**-0.5
            tl.store(results + row * HEADS * VALUE_DIM + own_values, result, values < VALUE_DIM)
        if not is_draft:
            target = tables + tl.load(run + 5) + first_block
            tl.store(_locate(pool, target, places, inside, BLOCK_STRIDE), matrix, inside)


@triton.jit
def _norm_and_gate(
    results,
    projected,
    weight,
    epsilon,
    gated,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIMS: tl.constexpr,
):
    row, dims = tl.program_id(0), tl.arange(0, DIMS)[None, :]
    heads = tl.program_id(1) * MEMBERS + tl.arange(0, MEMBERS)[:, None]
    columns, inside = heads * VALUE_DIM + dims, (heads < HEADS) & (dims < VALUE_DIM)
    x = load_floats(results + row * HEADS * VALUE_DIM + columns, inside)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + epsilon)[:, None]
    x *= load_floats(weight + dims, dims < VALUE_DIM)
    z = load_floats(projected + row * WIDTH + CHANNELS + columns, inside)
    tl.store(gated + row * HEADS * VALUE_DIM + columns, x * z / (1 + tl.exp(-z)), inside)
