"""`nnsched status --late`, and what asking costs the server."""

import collections
import contextlib
import json
import os
import re
import time
import types

import pytest
from typer.testing import CliRunner

import nnsched
from nnsched import Gate
from nnsched._api.settings import checked_settings
from nnsched._cli import status
from nnsched._cli.commands import app
from nnsched._observing.misses import RecentMisses
from nnsched._serve import allowance, rationed
from tests.graphs import RELU, X
from tests.serving import ThreadedServer


async def test_a_miss_is_shown_with_who_was_ahead_but_no_label_after_its_program_has_gone(monkeypatch):
    gate, start = Gate(), time.time()
    with ThreadedServer(checked_settings([nnsched.Device("simulated", ops=["Relu"], hold=gate)])) as server:

        def shown(*options):
            return CliRunner().invoke(app, ["status", "--socket", str(server.path), "--late", *options]).stdout

        assert shown() == "No request has missed its deadline.\n"
        async with nnsched.Runtime.connect(server.path) as one, nnsched.Runtime.connect(server.path) as other:
            ahead, behind = await one.compile(RELU, name="camera"), await other.compile(RELU, name="vad")
            running = ahead.submit(X, priority="high")
            one.stats()  # which the server answers once it has that request
            while "camera" not in shown():  # on a slow machine one may be late before it has joined the queue
                with pytest.raises(nnsched.DeadlineMissedError):
                    await behind.run(X, priority="low", timeout=0.2, label="secret")
            gate.open()
            await running

        def interrupt(_):
            raise KeyboardInterrupt

        monkeypatch.setattr(status, "time", types.SimpleNamespace(sleep=interrupt))
        table, line = shown("--watch"), shown("--watch", "--json")
    miss = next(each for each in json.loads(line)["late"] if "camera" in each["behind"])
    assert (miss["model"], miss["priority"], miss["pid"]) == ("vad", "low", os.getpid())
    assert start < miss["time"] < time.time() and miss["timeout"] == pytest.approx(0.2)
    assert re.search(r"vad +low +200.0 +\w+ +[\d.]+ +0.0 +camera \([\d.]+ ms\)", table)
    assert "secret" not in table + line and line.count("\n") == 1


@pytest.mark.parametrize(("floods", "each_keeps"), [(1, 64), (5, 51)])
def test_a_flood_of_misses_pushes_out_only_its_own(floods, each_keeps):
    misses = RecentMisses()
    misses.add("quiet", {"of": "quiet", "number": -1})
    for number in range(5000):
        misses.add(number % floods, {"of": number % floods, "number": number})
    kept = misses.oldest_first()
    assert collections.Counter(each["of"] for each in kept) == {"quiet": 1} | dict.fromkeys(range(floods), each_keeps)
    assert [each["number"] for each in kept] == [-1, *range(5000 - floods * each_keeps, 5000)]


def test_programs_that_came_and_went_take_no_room_for_good():
    misses = RecentMisses()
    for number in range(1000):
        misses.add(number, {"number": number})
    assert [each["number"] for each in misses.oldest_first()] == list(misses._numbers_of) == list(range(744, 1000))


def test_answers_take_a_twentieth_of_the_time_however_often_they_are_asked_for(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, made=0)
    clock.monotonic, clock.thread_time = lambda: clock.now, lambda: clock.made * 0.01
    monkeypatch.setattr(rationed, "time", clock)
    monkeypatch.setattr(allowance, "time", clock)

    def make():
        clock.made += 1
        return clock.now

    answers = rationed.Rationed()
    assert [answers.get(make) for _ in range(10)] and clock.made == 10
    for step in range(10_000):
        clock.now = step / 100
        assert clock.now - answers.get(make) < 0.25
    assert 500 < clock.made < 530


async def test_the_status_reads_the_whole_servers_memory_once_however_many_programs_there_are(monkeypatch):
    with ThreadedServer(checked_settings([nnsched.Device("simulated")])) as server:
        async with contextlib.AsyncExitStack() as stack:
            asking, *others = [await stack.enter_async_context(nnsched.Runtime.connect(server.path)) for _ in range(4)]
            reads = []
            monkeypatch.setattr(server.server._core, "resident_bytes", lambda: reads.append(None) or 0)
            assert len(asking._client.connection.status()["programs"]) == len(others)
            assert len(reads) == 1
