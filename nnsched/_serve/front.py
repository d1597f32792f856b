"""The *front*, which is the process that speaks the Open Inference Protocol, as the server sees it.

It connects like any program. So no body that it parses, and no fault in a network library, holds up the scheduler.

It opens only the models in its owner's folder, so it alone may run code without `--allow-code`. The server knows it by
the pid that the kernel gives for its connection. Whether a model runs code is decided by what the server's own drivers
say of its format, never by what a program says, and another program is refused even if that model is open already.
"""

import contextlib
import importlib.util
import ipaddress
import os
import re
import socket
import sys
from collections.abc import AsyncIterator

import anyio
import msgspec
from anyio.abc import Process

from nnsched._errors import InvalidRequestError, UnsupportedError
from nnsched._observing.log import Log
from nnsched._os.sockets import Peer

READY = b"ready\n"


class Address(msgspec.Struct, frozen=True):
    """With a `path`, a Unix socket's."""

    host: str = ""
    port: int = 0
    path: bytes = b""

    @classmethod
    def parse(cls, flag: str, text: str) -> "Address":
        """A port with no host is on loopback."""
        if text.startswith("unix:"):
            # gRPC's clients also write unix:///PATH.
            path = re.sub("^unix:(//(?=/))?", "", text)
            if not path:
                raise InvalidRequestError(f"{flag} is {text!r}; expected a path after it")
            return cls(path=os.fsencode(os.path.abspath(os.path.expanduser(path))))
        host, _, port = text.strip().rpartition(":")
        if not (port.isdecimal() and int(port) < 1 << 16) or "/" in host:
            raise InvalidRequestError(f"{flag} is {text!r}; expected PORT, HOST:PORT or unix:PATH")
        try:
            found = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InvalidRequestError(f"{flag} is {text!r}, whose host is unknown: {error}") from None
        return cls(str(min(found)[4][0]), int(port))

    @property
    def is_local(self) -> bool:
        return bool(self.path) or ipaddress.ip_address(self.host).is_loopback

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path.decode(errors='replace')}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class FrontOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Paths are bytes. `tls` is a certificate and its key, and `body_limit` bounds a request, once it is unpacked."""

    socket: bytes
    models: bytes
    http: Address | None = None
    grpc: Address | None = None
    token: str | None = None
    tls: tuple[bytes, bytes] | None = None
    body_limit: int = 1 << 26
    shared_memory: bool = False
    model_control: bool = False
    group: int | None = None  # whose members may use a Unix socket too


class Front:
    def __init__(self, options: FrontOptions) -> None:
        if not all(map(importlib.util.find_spec, ["aiohttp", "h2", "prometheus_client", "tritonclient", "uvloop"])):
            raise UnsupportedError("--http and --grpc need the extra 'serve' of nnsched")
        self._options, self._log = options, Log(None)
        self._process: Process | None = None

    def is_peer(self, peer: Peer) -> bool:
        """By the kernel's word on who has connected, which no program can forge, as it could a name or a message."""
        if self._process is None or self._process.returncode is not None:  # another may have its id by now
            return False
        return (peer.pid, peer.user) == (self._process.pid, os.geteuid())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """It is listening inside, and is started again if it dies. On leaving, it finishes its requests."""
        await self._start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep)
            yield
            tasks.cancel_scope.cancel()
        await self._end()

    async def _start(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", "nnsched._serve.inference.main"]
        process = await anyio.open_process(command, stderr=None, env=environment, start_new_session=True)
        assert process.stdin and process.stdout
        self._process = process  # before it has its options, and so before it connects
        said = b"the process for HTTP and gRPC has died as it started"
        with contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            await process.stdin.send(msgspec.json.encode(self._options) + b"\n")
            said = await process.stdout.receive()
        if said != READY:
            await self._end()
            raise InvalidRequestError(said.decode(errors="replace").strip())

    async def _keep(self) -> None:
        while self._process:
            self._log.write("warning", "front_lost", status=await self._process.wait())
            await self._end()
            await anyio.sleep(1)
            try:
                await self._start()
            except InvalidRequestError as error:
                self._log.write("warning", "front_failed", reason=str(error))

    async def _end(self) -> None:
        """The end of its input tells it to, as it does if the server is killed."""
        assert self._process and self._process.stdin
        async with self._process:
            await self._process.stdin.aclose()
            await self._process.wait()
