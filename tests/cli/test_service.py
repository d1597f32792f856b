"""The manual's systemd unit, and how programs find the server that it starts."""

import configparser
import contextlib
import grp
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import nnsched
from nnsched import _notice
from nnsched._os import sockets
from tests.graphs import RELU, RELU_OF_X, X

UNIT = (Path(__file__).parents[2] / "docs/examples/nnsched.service").read_text().replace("/opt/nnsched", sys.prefix)
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def service():
    (parser := configparser.ConfigParser()).read_string(UNIT)
    return parser["Service"]


@pytest.fixture
def root(monkeypatch):
    """A folder that stands for /, with no server, and a user who has named no socket."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "run").mkdir(0o755)
        Path(folder, "run/user").mkdir(0o700)
        monkeypatch.setattr(_notice, "MACHINE_SOCKET", folder + _notice.MACHINE_SOCKET)
        monkeypatch.setenv("XDG_RUNTIME_DIR", f"{folder}/run/user")
        monkeypatch.delenv("NNSCHED_SOCKET", raising=False)
        yield Path(folder)


@contextlib.contextmanager
def started(service, root):
    """Does what systemd would, but for the change of user and the sandbox. It waits until the server is ready."""
    folders = root / "run" / service["RuntimeDirectory"], root / "var/cache" / service["CacheDirectory"]
    for folder in folders:
        folder.mkdir(0o755, parents=True, exist_ok=True)
    line = service["ExecStart"].replace("--group nnsched", f"--group {grp.getgrgid(os.getegid()).gr_name}")
    program, *arguments = shlex.split(line)
    arguments = [f"{root}{each}" if each.startswith("/") else each for each in arguments]
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" in name}
    environment |= {"PATH": os.defpath, "HOME": os.devnull, "NOTIFY_SOCKET": f"{root}/notify"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(environment["NOTIFY_SOCKET"])
        systemd.settimeout(60)
        with subprocess.Popen([program, *arguments], env=environment, cwd="/") as server:
            try:
                assert systemd.recv(100) == b"READY=1"
                yield
            finally:
                server.terminate()
    assert server.returncode == 0


@contextlib.contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_a_program_that_names_no_socket_finds_the_service(service, root):
    with started(service, root), nnsched.BlockingRuntime.connect() as runtime:
        assert runtime.compile(RELU).run(X)["y"].tolist() == RELU_OF_X
    assert list((root / "var/cache/nnsched").iterdir())
    assert service.getboolean("RuntimeDirectoryPreserve") and not service.getboolean("PrivateNetwork", False)
    assert str(sockets.find_server()) == _notice.MACHINE_SOCKET  # while it is stopped


def test_a_users_own_server_comes_first_but_only_while_it_listens(root):
    own, machine = sockets.default_path(), Path(_notice.MACHINE_SOCKET)
    assert sockets.find_server() == own
    machine.parent.mkdir()
    with sockets.listening(own, None) as listener:
        assert sockets.find_server() == own
        listener.close()
        assert own.exists() and sockets.find_server() == machine


def test_a_folder_that_anyone_could_have_made_is_not_the_machines(root):
    Path(_notice.MACHINE_SOCKET).parent.mkdir()
    (root / "run").chmod(0o1777)
    assert sockets.find_server() == sockets.default_path()


@needs_root
def test_the_machines_server_may_be_another_users(root):
    Path(_notice.MACHINE_SOCKET).parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_notice.MACHINE_SOCKET)
        with acting_as(NOBODY):
            listener.listen()
        assert _notice.send(sockets.find_server(), {})


@needs_root
def test_a_user_outside_its_group_is_told_to_join_it(root, monkeypatch):
    monkeypatch.setattr(sockets, "default_path", lambda: root / "own")
    with sockets.listening(Path(_notice.MACHINE_SOCKET), group=12345), acting_as(NOBODY):
        assert sockets.find_server() == root / "own"
        assert "join that file's group" in sockets.advice_without_a_server()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    (path := tmp_path / "nnsched.service").write_text(UNIT)
    checked = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
