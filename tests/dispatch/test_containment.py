"""A fault in nnsched itself, or in what its caller gave it, ends only the requests that it concerns."""

import asyncio
import io
import logging
import typing

import pytest

import nnsched
from nnsched import ClosedError, DeadlineMissedError, Device, Fence, Gate, Priority
from nnsched._dispatch.pump import Pump
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler
from tests.graphs import DOUBLE, NEG, RELU, RELU_OF_X, X, parse
from tests.misses import miss_of

BRANCH = parse("""(float[N] x, bool c) => (float[N] y) {
    y = If(c) <then_branch = t () => (float[N] a) { a = Relu(x) }, else_branch = e () => (float[N] b) { b = Neg(x) }>
}""")


# No request waits for these two.
KINDS = [typing.get_origin(kind) or kind for kind in typing.get_args(events.Command)]
COMMANDS = [kind for kind in KINDS if kind not in (events.NeedReplica, events.VariantFailed)]


@pytest.mark.parametrize("kind", COMMANDS, ids=lambda kind: kind.__name__)
async def test_every_request_ends_whichever_command_raises(kind, monkeypatch):
    on, raised, is_armed = Pump.on, asyncio.Event(), False

    def rigged(pump, its_kind, perform, contain=None):
        def fail_once(command, now):
            if is_armed and its_kind is kind and not raised.is_set():
                raised.set()
                raise RuntimeError("a bug")
            perform(command, now)

        on(pump, its_kind, fail_once, contain)

    monkeypatch.setattr(Pump, "on", rigged)
    monkeypatch.setattr("nnsched._scheduling.books.GRACE", 0.01)
    gate, started = Gate(), Fence()
    devices = [
        Device("simulated", name="faulty", ops=["Neg"], fail="device"),
        Device("scripted", name="stubborn", act="stall, then write", started=started, hold=gate),
        Device("simulated", name="flat", ops=["Relu", "Neg"]),
        "onnxruntime",
    ]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        plain, stubborn = await runtime.compile(RELU, devices=["onnxruntime"]), await runtime.compile(DOUBLE)
        failing = await runtime.compile(NEG, devices=["faulty", "onnxruntime"])
        branching = await runtime.compile(BRANCH, devices=["flat"])
        assert len(branching.plan.steps) > 1

        is_armed = True
        executions = [stubborn.submit(X, priority=Priority.LOW)]
        if kind is not events.StartJob:
            await started.wait()
        executions += [
            plain.submit(X, priority=Priority.HIGH),
            plain.submit(X, priority=Priority.HIGH),
            plain.submit(X, priority=Priority.HIGH, timeout=60),
            failing.submit(X),
            branching.submit({**X, "c": True}),
        ]
        outcomes = await asyncio.gather(*executions[1:], return_exceptions=True)
        executions.append(stubborn.submit(X, priority=Priority.HIGH))
        executions[0].cancel(), executions[-1].cancel()
        await raised.wait()
        outcomes += await asyncio.gather(executions[0], return_exceptions=True)

        assert all(isinstance(outcome, nnsched.Error | nnsched.Result) for outcome in outcomes)
        assert sum("a bug" in str(outcome) for outcome in outcomes) <= 1
        gate.open()
        assert (await plain.run(X))["y"].tolist() == RELU_OF_X
        assert (await stubborn.run(X))["y"].tolist() == [-2, 4, -6, 8]


async def test_if_the_runtime_fails_every_waiter_hears_of_it(monkeypatch):
    started, hold = Fence(), Fence()
    devices = [Device("scripted", act="stall in prepare", started=started, hold=hold), "onnxruntime"]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        model = await runtime.compile(RELU, max_queued=1)
        fenced = model.submit(X, wait_for=[Fence()])
        waiters = [fenced, fenced.fence.wait(), model.run(X), runtime.compile(DOUBLE)]
        waiters = [asyncio.ensure_future(each) for each in waiters]
        await started.wait()
        monkeypatch.setattr(Scheduler, "handle", lambda *arguments: 1 / 0)
        waiters.append(model.submit(X, priority=Priority.HIGH))
        for outcome in await asyncio.gather(*waiters, return_exceptions=True):
            assert isinstance(outcome, nnsched.Error) and "the runtime has failed" in f"{outcome}{outcome.__cause__}"
        with pytest.raises(ClosedError, match="ZeroDivisionError"):
            model.submit(X)


class Raising:
    def info(self, event, **fields):
        raise OSError("the disk is full")


class Reentering:
    def info(self, event, **fields):
        self.model.submit(X).cancel()


@pytest.mark.parametrize("logger", [Raising(), Reentering()], ids=lambda logger: type(logger).__name__)
async def test_a_logger_ends_no_request(logger):
    async with nnsched.Runtime(["onnxruntime"], logger=logger) as runtime:
        logger.model = model = await runtime.compile(RELU)
        bystander = model.submit(X, wait_for=[go := Fence()])
        with pytest.raises(DeadlineMissedError):
            await model.run(X, wait_for=[Fence()], timeout=0.01)
        go.signal()
        assert (await bystander)["y"].tolist() == RELU_OF_X


async def test_a_standard_logger_gets_each_event_as_a_line():
    logger = logging.Logger("own", logging.INFO)
    logger.addHandler(logging.StreamHandler(written := io.StringIO()))
    async with nnsched.Runtime(["onnxruntime"], logger=logger) as runtime:
        model = await runtime.compile(RELU)
        await miss_of(lambda seconds: model.run(X, wait_for=[Fence()], timeout=seconds), 0.01)
    last_line = written.getvalue().splitlines()[-1]
    assert last_line.startswith("""event='deadline_missed' model="model 'test'" phase='fenced'""")
