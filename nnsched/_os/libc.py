"""The C library. Python has wrappers for most of these calls, but only if the machine that built it had them.

conda-forge's and some of uv's builds come from older systems than they run on.
"""

import ctypes
import os

# These calls never block, and letting go of the interpreter's lock could cost a wait to get it back.
_library = ctypes.PyDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Raises `OSError` where the function sets errno."""
    result: int = getattr(_library, function)(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
