import pytest
from hypothesis import given
from hypothesis import strategies as st

from triolet import StartupError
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


def divide_for_a_hybrid(budget, device_blocks=None):
    sizes = {"resident": 0, "block_bytes": MIB, "max_context": 1024, "max_requests": 1}
    return divide(budget, device_blocks=device_blocks, blocks_per_state=100, **sizes)


def test_the_pool_must_hold_a_state_and_some_tokens():
    with pytest.raises(StartupError, match="use --memory-budget 384MiB,"):
        divide_for_a_hybrid(180 * MIB)
    with pytest.raises(StartupError, match=r"recurrent state need 116 MiB.*--gpu-memory-budget"):
        divide_for_a_hybrid(999 * MIB, device_blocks=115)
    parts = divide_for_a_hybrid(181 * MIB)
    assert parts.pool_tokens == 256
    assert "1,856 tokens, less 1,600 for each reply's state" in parts.describe(0)
