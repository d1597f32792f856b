"""Files in memory, which not even SIGKILL can leave behind."""

import os
import weakref

from nnsched._errors import ResourceExhaustedError


class Memfd:
    """Closed with its last reference, which may be a message that has yet to be sent."""

    def __init__(self, name: str) -> None:
        try:
            self._fd = os.memfd_create(f"nnsched-{name}", os.MFD_CLOEXEC)
        except OSError as error:
            raise ResourceExhaustedError(f"cannot create a file in memory: {error}") from None
        weakref.finalize(self, os.close, self._fd).atexit = False

    def fileno(self) -> int:
        return self._fd

    def is_empty(self) -> bool:
        return not os.fstat(self._fd).st_size
