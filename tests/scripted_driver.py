"""A third party's driver, for one custom operation. Its option `act` makes it misbehave or tell what it sees."""

import os
import select
import signal
import sys
import threading

import msgspec
import numpy as np

from nnsched import driver

FAST = driver.Performance(time=0.1)
DESCRIPTIONS = {
    "bad time": {"capabilities": driver.Capabilities(time=float("nan"))},
    "bad type name": {"capabilities": driver.Capabilities(by_type={"half precision": FAST})},
    "bad extension": {"extensions": ("com example",)},
    "bad level": {"level": 7},
    "bad version": {"version": 1.0},
    "fast for integers": {"capabilities": driver.Capabilities(time=2, steady=False, by_type={"int32": FAST})},
    "fast if reduced": {"capabilities": driver.Capabilities(time=2, steady=False, reduced_precision=FAST)},
}


class ScriptedDriver(driver.Driver):
    def __init__(self, act="double", started=None, hold=None, kind="cpu", level=3, broken=None):
        """It is offline while the file `broken` exists."""
        self.act, self.started, self.hold, self.kind, self.level, self.broken = act, started, hold, kind, level, broken
        if act == "die at the start" and os.path.exists(broken):
            os.abort()
        print("chatter on stdout")
        print("chatter on stderr", file=sys.stderr)

    def describe(self):
        usual = driver.Description(version="0", type=self.kind, level=self.level, extensions=("com.example",))
        return msgspec.structs.replace(usual, **DESCRIPTIONS.get(self.act, {}))

    def status(self):
        return "offline" if self.broken and os.path.exists(self.broken) else "available"

    def supported_operations(self, model):
        if self.act == "crash when asked":
            os.abort()
        if self.act == "stall when asked" and model.operations[0].domain:
            self.stall()
        if self.act == "too few answers":
            return []
        everything = self.act in ("claim everything", "tell options") or self.act.startswith("fast")
        return [everything or operation.domain == "com.example" for operation in model.operations]

    def prepare(self, model, options):
        if self.act == "stall in prepare":
            self.stall()
        if self.act == "crash in prepare":
            signal.raise_signal(signal.SIGSEGV)
        return Step(self, options)

    def stall(self):
        os.eventfd_write(self.started, 1)
        select.select([self.hold], [], [])


class Step(driver.PreparedStep):
    def __init__(self, device, options):
        self.device, self.options, self.kept = device, options, None
        self.survives_errors = device.act == "wrongly survive"
        self.is_poisoned, self.aborted, self.built = False, threading.Event(), set()

    def execute(self, inputs, outputs):
        (x,), (offer,) = inputs, outputs
        if self.device.status() == "offline":
            raise driver.DeviceLostError("it was unplugged")
        if np.isnan(x).any():
            signal.raise_signal(signal.SIGSEGV)
        match self.device.act:
            case "poison" | "wrongly survive" if x[0] > 0:
                self.is_poisoned = True
                if self.device.started is not None:
                    os.eventfd_write(self.device.started, 1)
                    self.aborted.wait()
                raise ValueError("the data is bad")
            case "poison" | "wrongly survive" if self.is_poisoned:
                return [x * 0]
            case "wrong type":
                return [x.astype(np.float64)]
            case "wrong shape":
                return [x[:2]]
            case "wrong count":
                return [x, x]
            case "nothing":
                return None
            case "threads":
                return [np.full_like(x, self.options.threads)]
            case "tell options":
                options = self.options
                given = options.preference is not driver.Preference.LATENCY, options.reduced_precision
                return [np.float32([*given, options.priority != driver.Priority.MEDIUM, options.deadline < np.inf])]
            case "tell if offered":
                return [np.full_like(x, offer is not None)]
            case "stall, then write":
                self.device.stall()
                offer[...] = x * 2
                return [offer]
            case "build for each size" if len(x) not in self.built:
                os.eventfd_write(self.device.started, 1)
                while not select.select([self.device.hold], [], [], 0)[0]:  # at work, as a compiler is
                    if self.aborted.is_set():
                        raise InterruptedError
                self.built.add(len(x))
            case "run out of memory" if x[0] > 0:
                raise MemoryError
            case "write the input":
                x *= 2
                return [x]
            case "keep the offer":
                self.kept = offer if self.kept is None else self.kept
                self.kept[...] = x * 2
        return [x * 2]

    def abort(self):
        self.aborted.set()

    def timing(self):
        return 3600.0 if self.device.act == "wrong timing" else 1e-6
