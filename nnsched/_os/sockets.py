"""Unix sockets that only some users may use."""

import array
import contextlib
import errno
import fcntl
import os
import socket
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from nnsched import _notice
from nnsched._notice import CREDENTIALS, path_in_environment

_SO_PEERGROUPS = 59


class Peer(NamedTuple):
    """As it was when it connected. `pid` is 0 in another namespace."""

    pid: int
    user: int
    groups: frozenset[int]


def peer_of(end: socket.socket) -> Peer:
    pid, user, group = CREDENTIALS.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    groups = {group}
    with contextlib.suppress(OSError):  # it is in over 256
        groups.update(array.array("I", end.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)))
    return Peer(pid, user, frozenset(groups))


def listening_process(path: Path) -> int | None:
    """None if there is none, or it is in another namespace."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as end:
        end.setblocking(False)
        end.connect(os.fspath(path))
        return peer_of(end).pid or None
    return None


def named_path(given: object) -> Path | None:
    """The socket that the user has named, here or in the environment."""
    if given is None:
        given = path_in_environment()
        if not given:
            return None
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        # Only now, as it would add half to the time that `nnsched exec` takes.
        from nnsched._errors import InvalidRequestError

        raise InvalidRequestError(f"the socket is {given!r}; expected a path")
    return Path(os.path.abspath(os.path.expanduser(given)))


def find_server() -> Path:
    """Where a program looks if no socket is named: at this user's own server, or else at the machine's."""
    own, machine = default_path(), Path(_notice.MACHINE_SOCKET)
    if _may_use(machine) and listening_process(own) is None:
        return machine
    return own


def _may_use(machine: Path) -> bool:
    """Its folder is enough, so that a program which starts while the server restarts waits at the right path."""
    if not os.path.isdir(machine.parent):
        return False
    if machine.parent.parent.stat().st_mode & stat.S_IWOTH:  # as in some containers, where anyone may have made it
        return False
    return not _is_forbidden(machine)


def _is_forbidden(path: Path) -> bool:
    return os.path.exists(path) and not os.access(path, os.W_OK, effective_ids=True)


def advice_without_a_server() -> str:
    if _is_forbidden(Path(_notice.MACHINE_SOCKET)):
        return f"to use the one at {_notice.MACHINE_SOCKET}, join that file's group and log in again"
    return "start one with `nnsched serve`"


def default_path() -> Path:
    """Where this user's own server listens."""
    with warnings.catch_warnings(action="ignore"):  # that the user has no runtime folder, and gets one in /tmp
        return platformdirs.user_runtime_path("nnsched") / "socket"


@contextlib.contextmanager
def listening(path: Path, group: int | None) -> Iterator[socket.socket]:
    """It replaces a socket that nobody listens on. Only this user, and any `group`, may connect."""
    with socket.socket(socket.AF_UNIX) as listener:
        path.parent.mkdir(0o700 if group is None else 0o755, parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # or two servers that start together would each find it stale
            _remove_if_stale(path)
            os.fchmod(listener.fileno(), 0o600)  # which Linux gives the file from its first moment
            listener.bind(os.fspath(path))
            listener.listen(socket.SOMAXCONN)
            own = path.lstat()
        finally:
            os.close(folder)
        try:
            if group is not None:
                os.chown(path, -1, group)
                path.chmod(0o660)
            listener.setblocking(False)
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(own, path.lstat()):
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError(errno.EEXIST, "there is a file there that is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(os.fspath(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "a server is listening there already")
    path.unlink()


def tell_systemd(state: bytes) -> None:
    """If this is a service of the type `notify`."""
    address = os.environ.pop("NOTIFY_SOCKET", None)
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state, f"\0{address[1:]}" if address.startswith("@") else address)
