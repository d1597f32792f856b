"""A driver with a format of its own, whose models keep state. It can be given flaws."""

import os
import threading

import numpy as np

from nnsched import driver

TALLY = driver.WholeFormat(name="tally", title="a tally", companions=(".start",))
CONTENT = b"TALLY of all inputs"


class Tally(driver.Driver):
    """Adds up its inputs, from the number in the companion. A negative one is refused, and infinity never ends."""

    def __init__(self, flaw=None):
        self.flaw = flaw

    def describe(self):
        return driver.Description(version="1", type="accelerator", level=4, formats=(TALLY,))

    @classmethod
    def recognise(cls, file):
        return TALLY if file.read(5) == b"TALLY" else None

    def load(self, model, options):
        start = bytes(model.mapped(".start"))
        if bytes(model.mapped()) != CONTENT or not (start.endswith(b"\n") or self.flaw == "takes a cut companion"):
            if self.flaw == "crashes":
                os.abort()
            raise ValueError("it is cut short")
        return Total(int(start), self.flaw)


class Total(driver.LoadedModel):
    everyones = np.float32([0])

    def __init__(self, start, flaw):
        self.start, self.flaw, self.aborted = start, flaw, threading.Event()
        self.sum = self.everyones if flaw == "shares state" else np.float32([0])
        self.keeps_state = flaw != "hides state"
        self.inputs = [driver.ValueInfo("x", np.dtype("d" if flaw == "wrong type" else "f"), (1,))]
        self.outputs = [driver.ValueInfo("sum", np.dtype("f"), (1,))]

    def execute(self, inputs, outputs):
        (x,) = inputs
        if x < 0:
            self.sum += x * (self.flaw == "spoilt by errors")
            raise ValueError("it is negative")
        if np.isinf(x):
            self.aborted.wait()
            raise InterruptedError
        self.sum += x
        return [self.start + self.sum]

    def abort(self):
        self.aborted.set()


class Greedy(Tally):
    @classmethod
    def recognise(cls, file):
        return TALLY if b"TALLY".startswith(file.read(5)) else None


class Brittle(Tally):
    @classmethod
    def recognise(cls, file):
        return TALLY if file.read(5) == b"TALLY" and file.read().decode() else None
