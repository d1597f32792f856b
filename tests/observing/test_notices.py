"""What processes tell a server about themselves, and how `status` lists it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import nnsched
from nnsched import _notice
from nnsched._api.blocking import status_of_server
from nnsched._cli.status import _table
from nnsched._os import process_table
from nnsched._serve import notices
from tests.graphs import RELU
from tests.serving import ThreadedServer

PLAIN = [{"model": "a.onnx", "reason": "it profiles\x1b[2J"}]
SENDER = f"""
import json, runpy, sys
send = runpy.run_path({_notice.__file__!r})["send"]
print(send(sys.argv[1], json.loads(sys.argv[2])), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server():
    """One for each test, since a notice from this process would last for all of them."""
    with ThreadedServer() as server, nnsched.BlockingRuntime.connect(server.path) as runtime:
        server.status = lambda: status_of_server(runtime)
        server.entries = lambda pid: [each for each in server.status()["programs"] if each["pid"] == pid]
        yield server


def until(look):
    while not (found := look()):
        time.sleep(0.02)
    return found


@contextlib.contextmanager
def sender(path, **fields):
    """A Python that cannot import nnsched."""
    command = [sys.executable, "-IS", "-c", SENDER, path, json.dumps(fields)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"True\n"
        yield process


def test_a_process_is_listed_with_its_plain_sessions_until_it_ends(server):
    with sender(server.path, name="app.py", plain_sessions=PLAIN) as process:
        (entry,) = until(lambda: server.entries(process.pid))
        assert (entry["name"], entry["plain_sessions"], entry["mechanism"]) == ("app.py", PLAIN, None)
        assert rf"app.py ({process.pid}) runs a.onnx itself: it profiles\x1b[2J" in _table(server.status())
        until(server.path.with_name("socket.notices").exists)
        process.stdin.close()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # a zombie has ended too
        until(lambda: not server.entries(process.pid))
        until(lambda: os.listdir(server.path.parent) == ["socket"])


def test_a_process_has_one_entry_for_its_notices_and_connections(server):
    many = [{"model": f"{number}\udc80", "reason": "é" * 5000} for number in range(1000)]
    with nnsched.BlockingRuntime.connect(server.path) as runtime:
        (model := runtime.compile(RELU)).run({"x": [1]})
        assert _notice.send(server.path, {"priority": "LOW"})
        assert _notice.send(server.path, {"plain_sessions": many})
        until(lambda: all(each["priority"] and each["plain_sessions"] for each in server.entries(os.getpid())))
        (entry,) = server.entries(os.getpid())
    assert (entry["priority"], entry["completed"], entry["models"][0]["name"]) == ("low", 1, model.name)
    assert entry["plain_sessions"][-1] == {"model": "999?", "reason": "é" * 500}


@pytest.fixture
def kept(tmp_path):
    return notices.Notices(tmp_path / "socket")


def test_a_notice_that_was_overtaken_changes_only_what_the_later_one_left_out(kept):
    kept._note(os.getpid(), 0, {"name": "later", "sent": 2})
    kept._note(os.getpid(), 0, {"name": "earlier", "priority": "LOW", "sent": 1})
    assert [each.notice for each in kept] == [notices.Notice("later", "LOW")]


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"name": 1}', b'{"priority": "top"}', b'{"sent": "x"}', b'{"name": "\xff"}', b"[" * 9999]
)
def test_nonsense_is_dropped(kept, data):
    kept._note(os.getpid(), 0, notices._fields(data))
    assert not list(kept)


def test_a_pid_that_is_hidden_or_used_again_gets_nothing_of_another_process(kept, monkeypatch):
    kept._note(0, 0, {"name": "in another namespace"})
    kept._note(os.getpid(), 0, {"name": "first", "priority": "LOW"})
    (first,), own = kept, process_table.entry(os.getpid())
    monkeypatch.setattr(process_table, "entry", lambda pid: own._replace(started=own.started + 1))
    kept._note(os.getpid(), 0, {"name": "second"})
    assert not first.is_alive() and [each.notice for each in kept] == [notices.Notice("second")]


def test_one_user_cannot_fill_the_list_for_another(kept, monkeypatch):
    own = process_table.entry(os.getpid())
    monkeypatch.setattr(process_table, "entry", lambda pid: own)
    for pid in range(1, 301):
        kept._note(pid, 1000, {"name": "many"})
    kept._note(301, 1001, {"name": "other"})
    assert [each.notice.name for each in kept] == ["many"] * 256 + ["other"]


def test_the_next_server_knows_those_that_still_live(tmp_path):
    first, second, third = (notices.Notices(tmp_path / "socket") for _ in range(3))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        with first.keeping():
            first._note(process.pid, 1000, {"plain_sessions": PLAIN})
        with second.keeping():
            assert list(second) == list(first) != []
    with third.keeping():
        assert not list(third) and not os.listdir(tmp_path)


def test_a_link_in_place_of_the_file_is_not_followed(kept, tmp_path):
    (tmp_path / "precious").write_text("precious")
    (tmp_path / "socket.notices").symlink_to("precious")
    kept._note(os.getpid(), 0, {"name": "any"})
    with kept.keeping():
        assert (tmp_path / "precious").read_text() == "precious"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can listen as another user")
def test_another_users_server_is_told_only_if_it_was_named(server, monkeypatch):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(server.path.with_name("other")))
        os.seteuid(65534)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        monkeypatch.delenv("NNSCHED_SOCKET", raising=False)
        heard = []
        for _ in range(2):
            is_told = _notice.send(path, {"name": "secret"})
            with listener.accept()[0] as end:
                heard.append((is_told, b"secret" in end.recv(1000)))
            monkeypatch.setenv("NNSCHED_SOCKET", path)
        os.unlink(path)
    assert heard == [(False, False), (True, True)]
    assert not _notice.send(path, {}) and not _notice.send("a\0b" * 100, {})
