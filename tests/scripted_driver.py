"""A third party's driver, for one custom operation. Its option `act` makes it misbehave or tell what it sees."""

import os
import select
import sys

import numpy as np

from nnsched import driver


class ScriptedDriver(driver.Driver):
    def __init__(self, act="double", started=None, hold=None, kind="cpu"):
        self.act, self.started, self.hold, self.kind = act, started, hold, kind
        print("chatter on stdout")
        print("chatter on stderr", file=sys.stderr)

    def describe(self):
        return driver.Description(version="0", type=self.kind, level=driver.Level.L3, extensions=("com.example",))

    def supported_operations(self, model):
        if self.act == "crash when asked":
            os.abort()
        return [self.act == "claim everything" or operation.domain == "com.example" for operation in model.operations]

    def prepare(self, model, options):
        if self.act == "stall in prepare":
            self.stall()
        return Step(self, options)

    def stall(self):
        os.eventfd_write(self.started, 1)
        select.select([self.hold], [], [])


class Step(driver.PreparedStep):
    def __init__(self, device, options):
        self.device, self.options = device, options

    def execute(self, inputs, outputs):
        (x,), (offer,) = inputs, outputs
        match self.device.act:
            case "wrong type":
                return [x.astype(np.float64)]
            case "threads":
                return [np.full_like(x, self.options.threads)]
            case "tell if offered":
                return [np.full_like(x, offer is not None)]
            case "stall, then write":
                self.device.stall()
                offer[...] = x * 2
                return [offer]
        return [x * 2]
