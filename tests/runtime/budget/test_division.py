from hypothesis import given
from hypothesis import strategies as st

from triolet._units import MIB
from triolet.runtime._budget._division import NODE_BYTES, divide, workspace_bytes
from triolet.runtime._budget._workspace import FIRST_BYTES, Workspace
from triolet.runtime._input._grammars import COMPILER_BYTES


@given(st.integers(600 * MIB, 2**40), st.sampled_from([4096, 368_640]), st.integers(1, 5000))
def test_the_parts_never_add_up_to_more_than_the_budget(budget, block_bytes, max_requests):
    parts = divide(
        budget,
        resident=500 * MIB,
        block_bytes=block_bytes,
        device_blocks=None,
        max_context=8192,
        max_requests=max_requests,
    )
    pool = parts.num_blocks * (block_bytes + NODE_BYTES)
    others = parts.resident + parts.headroom + parts.workspace + parts.buffers
    assert 0 <= budget - (others + pool) < 2 * block_bytes
    assert parts.num_blocks >= 16


def test_even_the_smallest_context_leaves_room_to_compile_a_grammar():
    assert Workspace(workspace_bytes(2)).most >= FIRST_BYTES + COMPILER_BYTES
