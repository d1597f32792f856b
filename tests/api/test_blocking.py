"""A thread's request, when it meets a full queue or is interrupted."""

import concurrent.futures
import itertools
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import nnsched
from nnsched import ClosedError, ExecutionCancelledError, Fence
from nnsched._api.blocking import run_unless
from nnsched._api.requests.submitting import Submitter
from tests.graphs import RELU, RELU_OF_X, X


@pytest.fixture(scope="module")
def blocking():
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        yield runtime


@pytest.fixture
def full(blocking, monkeypatch):
    """A model whose queue is full until the fence is signalled, and an event for when a caller waits for room."""
    model, go, is_waiting = blocking.compile(RELU, max_queued=1), Fence(), threading.Event()
    model.submit(X, wait_for=[go])
    wait = Submitter.wait_for_place
    monkeypatch.setattr(Submitter, "wait_for_place", lambda *arguments: is_waiting.set() or wait(*arguments))
    yield model, go, is_waiting
    model.close()


def test_it_waits_for_room(full):
    model, go, is_waiting = full
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(model.run, X)
        assert is_waiting.wait(60)
        go.signal()
        assert running.result()["y"].tolist() == RELU_OF_X


def test_closing_ends_its_wait_for_room(full):
    model, _, is_waiting = full
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(model.run, X)
        assert is_waiting.wait(60)
        model.close()
        assert isinstance(running.exception(), ClosedError)


def test_one_that_gives_up_its_wait_for_room_leaves_its_target_and_the_room(full):
    model, go, is_waiting = full
    target = np.full(4, 7, np.float32)
    with pytest.raises(ExecutionCancelledError):
        run_unless(is_waiting.is_set, model, X, into={"y": target})
    go.signal()
    assert model.run(X)["y"].tolist() == RELU_OF_X and target.tolist() == [7] * 4


def test_one_that_is_interrupted_has_no_effect_afterwards(blocking):
    model, go, target, looks = blocking.compile(RELU), Fence(), np.full(4, 7, np.float32), itertools.count()

    def interrupt_once_it_is_sent():
        if next(looks):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_unless(interrupt_once_it_is_sent, model, X, into={"y": target}, wait_for=[go])
    go.signal()
    assert model.run(X)["y"].tolist() == RELU_OF_X and target.tolist() == [7] * 4
    assert blocking.stats()["models"][model.name]["cancelled"] == 1


def test_a_call_on_the_runtimes_own_thread_is_refused_rather_than_left_to_hang(blocking):
    model, errors = blocking.compile(RELU), []

    def placement(operation):
        for call in model.run, model.submit:
            with pytest.raises(nnsched.Error, match="its own thread") as caught:
                call(X)
            errors.append(caught.value)

    blocking.compile(RELU, placement=placement)
    assert len(errors) == 2


def test_a_second_start_is_refused_and_does_no_harm():
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        model = runtime.compile(RELU)
        with pytest.raises(nnsched.InvalidRequestError, match="started already"):
            runtime.start()
        assert model.run(X)["y"].tolist() == RELU_OF_X


def test_an_execution_has_a_fence_where_python_skips_assertions(tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    program = """
import nnsched
with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
    execution = runtime.compile("relu.onnx").submit({"x": [1]})
    execution.result()
    print(execution.fence)
"""
    printed = subprocess.check_output([sys.executable, "-O", "-c", program], cwd=tmp_path, text=True)
    assert printed == "<Fence signalled>\n"
