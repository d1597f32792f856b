"""What one program can take of its server is bounded, and it gets that back when it mends its ways."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import socket
import threading
import types

import anyio
import numpy as np
import pytest

import nnsched
import rude_programs
from nnsched import ClosedError, Device, Fence, ResourceExhaustedError
from nnsched._api.settings import checked_settings
from nnsched._compiling.source import sha256
from nnsched._loop import in_thread
from nnsched._os.sockets import Peer
from nnsched._protocol import to_server
from nnsched._serve import allowance, connection_counts, executions, reading
from nnsched._serve.program import Program
from tests.graphs import NEG, RELU, RELU_OF_X, X, parse
from tests.logs import Log
from tests.serving import ThreadedServer


@pytest.fixture(scope="module")
def server():
    devices = ["onnxruntime", Device("simulated", name="card", ops=["Relu"])]
    with ThreadedServer(checked_settings(devices), memory=1 << 20) as server:
        yield server


def connect(server):
    return nnsched.Runtime.connect(server.path)


async def test_connections_that_say_nothing_count_against_their_process(monkeypatch):
    monkeypatch.setattr(connection_counts, "MOST_FOR_A_PROCESS", 2)
    monkeypatch.setattr("nnsched._serve.server._SECONDS_TO_GREET", 3600)
    with ThreadedServer() as server, socket.socket(socket.AF_UNIX) as one, socket.socket(socket.AF_UNIX) as other:
        for end in one, other:
            end.connect(str(server.path))
        with pytest.raises(ClosedError, match="this process has 2 connections") as refused:
            await connect(server).start()
        assert refused.value.transient
        one.shutdown(socket.SHUT_WR)
        one.makefile("rb").read()
        await (await connect(server).start()).aclose()


def test_no_process_or_user_takes_anothers_places():
    taken, groups = connection_counts.ConnectionCounts(), frozenset()
    with contextlib.ExitStack() as connected:
        for number in range(connection_counts.MOST_FOR_A_USER):
            peer = Peer(1 + number // connection_counts.MOST_FOR_A_PROCESS, 1000, groups)
            assert taken.objection(peer) is None
            connected.enter_context(taken.counting(peer))
        assert "user 1000 has" in taken.objection(Peer(99, 1000, groups))
        assert taken.objection(Peer(99, 1001, groups)) is None
    assert taken.objection(peer) is None


async def test_a_program_that_does_not_read_is_not_read_until_it_does(server, monkeypatch):
    monkeypatch.setattr(reading, "_TOO_FAR_BEHIND", 1000)
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(str(server.path))
        rude = rude_programs.RawProgram(end)
        (served,) = (each for each in list(server.server._programs) if not each.name)
        served._link.end._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
        requests = rude.requests()
        end.sendall(b"".join(itertools.islice(requests, 1)))
        while served._link.end.unsent_bytes <= 1000:
            await asyncio.sleep(0.01)
        end.sendall(b"".join(itertools.islice(requests, 5)))
        async with connect(server) as neighbour:
            model = await neighbour.compile(RELU)
            for _ in range(200):  # each takes turns of the loop in which the other could have been read
                assert (await model.run(X))["y"].tolist() == RELU_OF_X
        assert served.connection.stats()["requests"]["submitted"] < 200
        ended = 0
        while ended < 600:
            ended += sum(isinstance(each, to_server.Succeeded) for each in rude.receive())
        rude.questions.close()


async def test_hoarded_states_are_bounded_and_go_back_in_any_number(server, monkeypatch):
    monkeypatch.setattr(executions, "_FEWEST_LOANS", 1500)
    async with connect(server) as runtime:
        model, hoard = await runtime.compile(NEG), []
        with pytest.raises(ResourceExhaustedError, match="to hold 1500 results and states"):
            for _ in range(2000):
                hoard.append(model.state({"x": "y"}, initial=X))
                await model.run({}, state=hoard[-1])
        assert 1400 < len(hoard) <= 1501
        hoard.clear()
        runtime.stats()  # so the server has them back
        assert (await model.run(X))["y"].tolist() == [1, -2, 3, -4]


async def test_small_results_that_a_program_has_not_acknowledged_count_against_its_memory(server, monkeypatch):
    async with connect(server) as runtime:
        model, x, receipts = await runtime.compile(NEG), {"x": np.ones(1024, np.float32)}, []
        loans = runtime._client.connection.joining.server.link.loans
        with monkeypatch.context() as patch, pytest.raises(ResourceExhaustedError, match="yet to read over 1048576"):
            patch.setattr(loans, "give_back", receipts.append)
            for _ in range(300):
                await model.run(x)
        assert len(receipts) == 258
        for receipt in receipts:
            loans.give_back(receipt)
        assert (await model.run(x))["y"].sum() == -1024


async def test_buffers_past_a_programs_part_of_a_device_lie_in_shared_memory(server):
    async with connect(server) as runtime:
        model = await runtime.compile(RELU, devices=["card"])
        roles = model.inputs["x"], model.outputs["y"]
        assert (await runtime.device_buffer(*roles, shape=1 << 19)).device is None
        first, second, third = [await runtime.device_buffer(*roles, shape=200_000) for _ in range(3)]
        await first.write(X["x"])
        await second.write(X["x"])
        await model.run({"x": first}, into={"y": third})
        (worker,) = (each for each in server.server._core.devices["card"].workers if each.buffers)
        assert worker.buffers == 1
        assert [(await each.read()).tolist() for each in (second, third)] == [X["x"].tolist(), RELU_OF_X]


async def test_the_files_of_a_programs_models_are_bounded(server):
    server.server._limits = dataclasses.replace(server.server._limits, files=4)
    large = parse("(float[N] x) => (float[N] y) { y = Add(x, w) }", w=np.ones(1 << 17, np.float32))
    async with connect(server) as one, connect(server) as other:
        models = []
        with pytest.raises(ResourceExhaustedError, match="holds 4 files of models"):
            for _ in range(4):
                models.append(await one.compile(large))
        assert models and await other.compile(large)


async def test_an_abandoned_compile_stops_hashing():
    started, ended = threading.Event(), threading.Event()

    def hash_without_end():
        started.set()
        try:
            with open("/dev/zero", "rb") as zeros:
                sha256(zeros.fileno())
        finally:
            ended.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: in_thread(hash_without_end, abandon_on_cancel=True))
        await asyncio.to_thread(started.wait)
        tasks.cancel_scope.cancel()
    await asyncio.to_thread(ended.wait)


def test_an_allowance_comes_back_at_its_rate_and_no_further_than_its_burst(monkeypatch):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(allowance, "time", clock)
    spent = allowance.Allowance(10, per_second=2)
    assert [spent.spend(6), spent.spend(6), spent.spend_if_left(1)] == [0, 1, False]
    clock.now = 100
    assert [spent.spend_if_left(10), spent.spend_if_left(1)] == [True, False]


async def test_a_stopping_server_lets_a_program_go_without_waiting_for_the_others():
    with ThreadedServer() as server:
        async with connect(server) as busy, nnsched.Runtime.connect(server.path, logger=(log := Log())):
            model = await busy.compile(RELU)
            waiting = model.submit(X, wait_for=[fence := Fence()])
            busy.stats()  # so the server has it
            server.stop()
            await log.until("server_lost")
            fence.signal()
            assert (await waiting)["y"].tolist() == RELU_OF_X


async def test_no_program_pays_for_a_collection_of_the_servers_garbage(server, monkeypatch):
    clock, charged, answer = [0.0], [], Program._answer

    def collecting(program, question):
        clock[0] += gc.isenabled()  # as if each allocation that could start one did, and that took a second
        return answer(program, question)

    monkeypatch.setattr(reading, "time", types.SimpleNamespace(thread_time=lambda: clock[0]))
    monkeypatch.setattr(Program, "_answer", collecting)
    monkeypatch.setattr(allowance.Allowance, "spend", lambda _, seconds: charged.append(seconds) or 0.0)
    async with connect(server) as runtime:
        runtime.stats()
    assert not charged and gc.isenabled()


async def test_the_requests_of_a_program_that_leaves_end_a_few_in_each_turn(monkeypatch):
    monkeypatch.setattr(executions, "_ENDED_IN_A_TURN", 2)
    in_this_turn, counts, ended = [], [], executions.ProgramExecutions.report_end

    def counting(program, execution, outcome):
        in_this_turn.append(execution)
        counts.append(len(in_this_turn))
        asyncio.get_running_loop().call_soon(in_this_turn.clear)
        ended(program, execution, outcome)

    monkeypatch.setattr(executions.ProgramExecutions, "report_end", counting)
    with ThreadedServer() as server:
        async with connect(server) as runtime:
            model = await runtime.compile(RELU)
            chain = [model.submit(X, wait_for=[Fence()])]
            for _ in range(6):
                chain.append(model.submit({"x": chain[-1]["y"]}))
            runtime.stats()  # so the server has them all
            server.stop()
            server.stop()
            for execution in chain:
                with pytest.raises(ClosedError, match="shutting down") as closed:
                    await execution
                assert closed.value.transient
    assert len(counts) == 7 and max(counts) == 2
