import contextlib
import mmap
import os

from nnsched._os.descriptors import Memfd, read_whole, write_whole

SIZE = (1 << 31) + 4096


def untouched_memory():
    """It costs nothing until it is written, and then few page faults."""
    memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def test_more_than_one_system_call_can_move_is_written_whole():
    file = Memfd("large")
    with untouched_memory() as data:
        data[-1] = 7
        write_whole(file.fileno(), data)
    assert os.pread(file.fileno(), 2, SIZE - 1) == b"\7"


def test_more_than_one_system_call_can_move_is_read_whole():
    file = Memfd("large")
    os.pwrite(file.fileno(), b"\7", SIZE - 1)
    with untouched_memory() as data:
        read_whole(file.fileno(), data)
        assert data[-1] == 7
