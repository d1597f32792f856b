"""What becomes of requests while their caller blocks the event loop."""

import asyncio
import select
import socket
import threading
import time

import pytest

import nnsched
from nnsched import DeadlineMissedError
from nnsched._api.portal import Portal
from nnsched._scheduling import books
from tests.graphs import RELU, RELU_OF_X, X


async def test_an_answer_that_is_waiting_is_read_before_its_worker_is_judged(held, monkeypatch):
    runtime, gate, model = held
    monkeypatch.setattr(books, "GRACE", 0.0)
    execution, dispatcher = model.submit(X), runtime._client.connection._core.dispatcher
    (process,) = (job.host.process for job in dispatcher.jobs._jobs.values())
    execution.cancel()
    gate.open()
    select.select([process._jobs._socket], [], [])
    following = model.submit(X)
    assert not process.is_doomed
    assert (await following)["y"].tolist() == RELU_OF_X
    await asyncio.sleep(0)
    assert not process.is_doomed


def test_a_blocking_timeout_starts_at_the_call(monkeypatch):
    blocked, called, call_soon = threading.Event(), threading.Event(), Portal.call_soon

    def block_the_loop(operation):
        blocked.set()
        called.wait()
        time.sleep(0.05)  # the whole of the timeout

    def call_soon_and_tell(*arguments):
        call_soon(*arguments)
        called.set()

    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        model = runtime.compile(RELU)
        compiling = threading.Thread(target=runtime.compile, args=(RELU,), kwargs={"placement": block_the_loop})
        compiling.start()
        blocked.wait()
        monkeypatch.setattr(Portal, "call_soon", call_soon_and_tell)
        with pytest.raises(DeadlineMissedError, match="had passed already") as caught:
            model.run(X, timeout=0.05)
        assert caught.value.transient
        compiling.join()


async def test_a_worker_goes_on_to_its_next_job_by_itself(runtime):
    model = await runtime.compile(RELU, devices=["onnxruntime"])
    for _ in range(2):
        await model.run(X)
    executions = [model.submit(X) for _ in range(3)]
    channel = next(iter(runtime._client.connection._core.dispatcher.jobs._jobs.values())).host.process._jobs._socket
    while select.select([channel], [], []) and channel.recv(1 << 16, socket.MSG_PEEK).count(b"Ran") < 2:
        pass
    unblocked = time.monotonic()
    assert [(await each).timing.steps[0].end < unblocked for each in executions] == [True, True, False]
