"""Functions for the tests. A worker imports this module, so it imports little."""

import ctypes
import os
import signal
import time


def wait_for(pipe):
    with open(pipe, "rb", buffering=0) as file:
        file.read(1)


class Counter:
    """Counts its calls. `x` says how it is to misbehave, once it has told `started`."""

    WELL, WAITS, RAISES, CRASHES, EXITS, LOOPS, SLEEPS, IS_STUCK = range(8)

    def __init__(self, started=None, go=None):
        self.count, self.started, self.go = 0, started, go

    def __call__(self, x):
        self.count += 1
        if x == self.IS_STUCK:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if x != self.WELL and self.started:
            self.started.write_bytes(b"x")
        match int(x):
            case self.WAITS:
                wait_for(self.go)
            case self.RAISES:
                raise ValueError("as asked")
            case self.CRASHES:
                ctypes.string_at(0)
            case self.EXITS:
                os._exit(3)
            case self.LOOPS:
                while True:
                    try:  # noqa: SIM105
                        sum(range(100))
                    except Exception:
                        pass
            case self.SLEEPS:
                try:
                    time.sleep(1000)
                finally:
                    time.sleep(0.02)  # in which it is aborted again and again
                    self.count += 10
            case self.IS_STUCK:
                ctypes.PyDLL(None).sleep(1000)
        return {"y": self.count, "pid": os.getpid()}


COUNTED = {"y": ("int64", ()), "pid": ("int64", ())}
