"""Servers for the tests and the benchmarks: on loopback, or in network namespaces of their own."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

_EXAMPLES = Path(__file__).parents[1] / "docs/examples"


@contextlib.contextmanager
def server_process(
    devices: Iterable[str] = ("onnxruntime",),
    path: Path | None = None,
    arguments: Sequence[Any] = (),
    prefix: Sequence[str] = (),
) -> Iterator[Any]:
    """`nnsched serve`, once it is listening. It has the `path` of its socket, and the lines of its `log`."""
    with tempfile.TemporaryDirectory() as folder:
        path = path or Path(folder, "socket")
        options = ["--socket", path, *(f"--device={each}" for each in devices), *arguments]
        command = [*prefix, sys.executable, "-m", "nnsched", "serve", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            server.path, server.log = path, []
            (reader := threading.Thread(target=lambda: list(map(server.log.append, server.stderr)))).start()
            try:
                logged(server, "event='listening'")
                yield server
            finally:
                server.kill()
                reader.join()


def logged(server: Any, pattern: str, count: int = 1) -> re.Match[str]:
    """It waits for so many such lines, and gives the last."""
    while len(found := list(filter(None, (re.search(pattern, line) for line in server.log)))) < count:
        assert server.poll() is None, "".join(server.log)
        time.sleep(0.01)
    return found[count - 1]


@contextlib.contextmanager
def inference_server(folder: Path, *arguments: Any, host: str = "127.0.0.1", **options: Any) -> Iterator[Any]:
    """Once it has tried to load all its models. It has the addresses `http` and `grpc`."""
    arguments = "--models", folder, "--http", f"{host}:0", "--grpc", f"{host}:0", *arguments
    with server_process(arguments=arguments, **options) as server:
        server.http, server.grpc = (logged(server, f"'{name}' address='(.*)'")[1] for name in ("http", "grpc"))
        logged(server, "event='ready'")
        yield server


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((host, port))


def has_namespaces() -> bool:
    with contextlib.suppress(OSError, subprocess.CalledProcessError), namespace(0):
        return True
    return False


@contextlib.contextmanager
def namespace(number: int) -> Iterator[tuple[str, list[str]]]:
    """One that only this machine can reach. Gives its address, and what to put before a command to run it there."""
    name, network = f"nns{os.getpid()}-{number}", f"10.213.{os.getpid() % 250}"
    inside = ["ip", "netns", "exec", name]
    subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
    try:
        for command in (
            f"ip link add {name} type veth peer name inner netns {name}",
            f"ip address add {network}.{4 * number + 1}/30 dev {name}",
            f"ip link set {name} up",
            f"ip -n {name} address add {network}.{4 * number + 2}/30 dev inner",
            f"ip -n {name} link set inner up",
            f"ip -n {name} link set lo up",
        ):
            subprocess.run(command.split(), check=True, capture_output=True)
        yield f"{network}.{4 * number + 2}", inside
    finally:
        subprocess.run(["ip", "link", "delete", name], capture_output=True)
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def nginx(addresses: Sequence[str], site: str | None = None) -> Iterator[str]:
    """In front of three servers, with the manual's configuration or an edited copy. Gives its address."""
    port = free_port()
    site = (site or (_EXAMPLES / "nginx.conf").read_text()).replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    for number, address in enumerate(addresses, start=1):
        site = site.replace(f"192.0.2.{number}:8000", address)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        paths = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        head = "daemon off; pid pid; error_log log; events { worker_connections 4096; }"
        Path(folder, "conf").write_text(f"{head} http {{ access_log off; {paths}\n{site} }}")
        with subprocess.Popen(["nginx", "-p", folder, "-c", "conf", "-e", "stderr"]) as process:
            try:
                while not Path(folder, "pid").exists():
                    assert process.poll() is None
                    time.sleep(0.01)
                yield f"127.0.0.1:{port}"
            finally:
                process.terminate()
