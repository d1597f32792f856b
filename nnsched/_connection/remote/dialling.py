"""The sockets by which a program reaches its server."""

import contextlib
import itertools
import os
import socket
import threading
import weakref
from pathlib import Path

import anyio

from nnsched._errors import ClosedError, ResourceExhaustedError, UnsupportedError, refusal
from nnsched._notice import GREETING, MARK
from nnsched._os import sockets
from nnsched._protocol import to_server
from nnsched._protocol.channel import NO_SIGNAL, READ_SIZE, Framer, frame
from nnsched._protocol.link import read_greeting

_SECONDS_TO_ANSWER, _SECONDS_BETWEEN_CONNECTS = 2, 0.01
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Or the server would not notice the end of a program while a forked child of it lived."""
    for end in _open:
        end.close()


os.register_at_fork(after_in_child=_close_in_child)


class NoServerError(ClosedError):
    """Nothing listens on the socket."""


async def dial(path: Path, *, trusts_any_user: bool, user: int | None) -> socket.socket:
    """A socket to a server of this version. The server will see the program's models and data, so its user matters.

    Root's is always accepted. With `user`, so is that user's alone. Without, so is that of this process's user, or
    anyone's if the caller `trusts_any_user`.
    """
    with contextlib.ExitStack() as on_failure:
        try:
            end = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            _open.add(end)
            end.setblocking(False)
            await _connect(end, path)
            owner = sockets.peer_of(end).user
            if user is not None and owner not in (0, user):
                raise ClosedError(f"the server at {path} is that of user {owner}; the one before was user {user}'s")
            if user is None and not trusts_any_user and owner not in (0, os.geteuid()):
                raise ClosedError(f"the server at {path} is that of user {owner}; name it, if you mean to use it")
            with contextlib.suppress(ConnectionError):  # a server that has no place for it does not wait for this
                end.send(GREETING.pack(MARK, to_server.VERSION), NO_SIGNAL)
            version = await read_greeting(end)
        except (FileNotFoundError, ConnectionRefusedError):
            advice = sockets.advice_without_a_server()
            raise NoServerError(f"no server listens at {path}; {advice}", transient=True) from None
        except ConnectionResetError:
            raise ClosedError(f"the server at {path} has gone", transient=True) from None
        except OSError as error:
            raise refusal(f"cannot connect to {path}", error, ClosedError) from None
        if version is None:
            raise ClosedError(f"what listens at {path} did not answer as `nnsched serve` does")
        if version != to_server.VERSION:
            older = "server" if version < to_server.VERSION else "program"
            raise UnsupportedError(
                f"the server at {path} speaks version {version} of nnsched's protocol, and this program version "
                f"{to_server.VERSION}; upgrade the {older}'s nnsched"
            )
        on_failure.pop_all()
    return end


async def _connect(end: socket.socket, path: Path) -> None:
    while True:
        try:
            return end.connect(os.fspath(path))
        except BlockingIOError:  # too many wait to be accepted, and the kernel does not say when that ends
            await anyio.sleep(_SECONDS_BETWEEN_CONNECTS)


class Questions:
    """For the calls that cannot await. Any thread may ask, and is held up for the trip."""

    def __init__(self, fd: int) -> None:
        self._socket, self._framer = socket.socket(fileno=fd), Framer(to_server.Answer)
        _open.add(self._socket)
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._is_silent = False

    def ask(self, about: to_server.Topic) -> to_server.Answer | None:
        """None if the server has gone."""
        with self._lock:
            try:
                if self._is_silent:  # then nobody waits for it again, until it has said something
                    self._socket.settimeout(0)
                    self._socket.recv(1, socket.MSG_PEEK)
                self._is_silent = False
                self._socket.settimeout(_SECONDS_TO_ANSWER)
                number = next(self._numbers)
                self._socket.sendall(frame(to_server.Question(number, about)), NO_SIGNAL)
                while data := self._socket.recv(READ_SIZE):
                    answers: list[to_server.Answer] = self._framer.feed(data)
                    if answers and answers[-1].number == number:  # the others came too late
                        return answers[-1]
            except (TimeoutError, BlockingIOError):
                self._is_silent = True
                raise ResourceExhaustedError(f"the server has not answered in {_SECONDS_TO_ANSWER} s") from None
            except OSError:
                pass
        return None

    def close(self) -> None:
        self._socket.close()
