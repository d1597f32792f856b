"""A vendor's driver, with two formats of its own. A file is a line that names its format, and then JSON."""

import json
import os
import signal
import threading

import numpy as np

from nnsched import driver

SCALE = driver.WholeFormat(name="scale", title="a scaler", runs_code=False, companions=(".weights",))
SCRIPT = driver.WholeFormat(name="script", title="a vendor's script")


def save(path, factor=2.0, *, format=SCALE, size=1, **settings):
    """It gives `y`, which is `x` times the factor, and `facts` about the run."""
    path.write_text(f"{format.name}\n{json.dumps(settings)}")
    if format.companions:
        np.full(size, factor, np.float32).tofile(path.with_suffix(".weights"))
    return path


class Vendor(driver.Driver):
    def __init__(self, type="cpu", time=1.0, tolerance=None, fails=None):
        self.type, self.time, self.tolerance, self.fails = type, time, tolerance, fails

    @classmethod
    def recognise(cls, file):
        return {b"scale\n": SCALE, b"script\n": SCRIPT}.get(file.readline(10))

    def describe(self):
        return driver.Description(
            version="1",
            type=self.type,
            formats=(SCALE, SCRIPT),
            capabilities=driver.Capabilities(time=self.time),
            tolerance=self.tolerance,
        )

    def load(self, model, options):
        if self.fails == "load":
            raise driver.DeviceLostError("it is too hot")
        return Scaler(model, options, self.fails)


class Scaler(driver.LoadedModel):
    def __init__(self, model, options, fails):
        settings = json.loads(bytes(model.mapped()).partition(b"\n")[2])
        self.weights = np.frombuffer(model.mapped(".weights"), np.float32) if model.companions else np.float32([1])
        self.inputs = [driver.ValueInfo("x", np.float32, tuple(settings.get("shape", [None])))]
        self.outputs = [
            driver.ValueInfo(settings.get("output", "y"), np.float32, (None,)),
            driver.ValueInfo("facts", np.int64, (None, 4)),
        ]
        self.keeps_state, self.threads = settings.get("keeps_state", False), settings.get("threads")
        self.metadata, self.log = {"maker": "us"}, settings.get("log")
        self.fails, self.runs, self.thread = fails, 0, threading.get_ident()

    def execute(self, inputs, outputs):
        (x,), self.runs = inputs, self.runs + 1
        if self.log:
            with open(self.log, "a") as log:
                print(x[0], file=log)
        if self.fails == "run":
            raise driver.DeviceLostError("it is too hot")
        if x[0] == -1:
            raise ValueError("it is negative")
        if x[0] == -2:
            signal.raise_signal(signal.SIGKILL)
        facts = [os.getpid(), self.runs, len(x), self.thread == threading.get_ident()]
        return [x * self.weights[-1], np.int64([facts] * len(x))]
