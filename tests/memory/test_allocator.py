import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnsched import ResourceExhaustedError
from nnsched._memory.allocator import Allocator

BYTE = np.dtype("uint8")
MB = 1 << 20


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 300_000)), max_size=60))
def test_live_blocks_are_aligned_and_keep_their_contents(actions):
    allocator, live = Allocator(limit=3 * MB), []
    for number, (free, size) in enumerate(actions):
        if live and (free or len(live) > 6):
            live.pop(size % len(live))
        live.append((number, allocator.allocate(size).array((size,), BYTE)))
        live[-1][1][:] = number
    allocator.close()
    for number, array in live:
        assert not array.size or array.ctypes.data % 64 == 0
        assert (array == number).all()


def test_a_block_is_reused_only_when_its_last_view_has_gone():
    allocator = Allocator(MB)
    array = allocator.allocate(1000).array((1000,), BYTE)
    address, view = array.ctypes.data, array[10:].reshape(10, -1).T
    del array
    other = allocator.allocate(1000).array((1000,), BYTE)
    assert other.ctypes.data != address
    del view
    assert allocator.allocate(1000).array((1000,), BYTE).ctypes.data == address


def test_the_limit_says_whether_waiting_could_help():
    allocator = Allocator(MB)
    block = allocator.allocate(MB)
    for size, transient in (1, True), (MB + 1, False):
        with pytest.raises(ResourceExhaustedError, match="memory_limit") as caught:
            allocator.allocate(size)
        assert caught.value.transient is transient
    del block
    assert allocator.allocate(MB).size == MB


def test_a_block_that_outlives_the_allocator_pins_only_its_own_pages():
    allocator = Allocator(64 * MB)
    kept, early, late = (allocator.allocate(size) for size in (MB, 8 * MB, 8 * MB))
    for block in kept, early, late:
        np.asarray(block)[:] = 7
    del early, block
    allocator.close()
    del late
    assert os.fstat(kept.segment.fileno()).st_blocks * 512 <= 2 * MB
    assert (np.asarray(kept) == 7).all()
