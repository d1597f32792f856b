"""Keeps a program joined to whichever server listens at a path.

While there is none, it looks now and then, and whenever a caller needs one.
"""

import functools
from typing import Protocol

import anyio

from nnsched._connection.core import CLOSED
from nnsched._connection.remote.dialling import NoServerError, dial
from nnsched._connection.remote.joined import JoinedServer, News
from nnsched._errors import ClosedError, Error, duplicate
from nnsched._loop import Loop
from nnsched._notice import is_open_to_any_server
from nnsched._os import sockets
from nnsched._protocol import to_server

_SECONDS_BETWEEN_LOOKS, _SECONDS_AFTER_A_REFUSAL = 0.5, 5.0


class JoiningListener(Protocol):
    def joined(self, server: JoinedServer, memory_limit: int, *, is_first: bool) -> None: ...
    def told(self, news: News) -> None: ...
    def lost(self, server: JoinedServer, error: Error) -> None: ...
    def not_found(self, error: Error) -> None: ...
    def closed(self, error: Error) -> None: ...


class Joining:
    """It has a `server`, or is `closed_by` an error, or else the server is away. `latest` may have gone.

    Unless it `rejoins`, it closes when its server goes. With a `user`, only that user's server will do, or root's.
    """

    def __init__(self, path: object, listener: JoiningListener, *, rejoins: bool, user: int | None) -> None:
        named = sockets.named_path(path)
        self.path = named or sockets.find_server()
        self._trusts_any_user = named is not None or is_open_to_any_server(self.path)
        self.server: JoinedServer | None = None
        self.latest: JoinedServer | None = None
        self.closed_by: Error | None = None
        self.rejoins, self._listener, self._trusted_user = rejoins, listener, user
        self._why_away: Error = ClosedError(CLOSED)
        self._wanted, self._looked = anyio.Event(), anyio.Event()

    async def run(self, loop: Loop) -> None:
        """Until it has closed, and any server has taken its leave."""
        while not self.closed_by:
            server = JoinedServer(f"the server at {self.path}", self, loop)
            await server.attend(
                functools.partial(dial, self.path, trusts_any_user=self._trusts_any_user, user=self._trusted_user)
            )
            is_refused = server is not self.latest and not isinstance(self._why_away, NoServerError)
            if not self.closed_by:
                with anyio.move_on_after(_SECONDS_AFTER_A_REFUSAL if is_refused else _SECONDS_BETWEEN_LOOKS):
                    await self._wanted.wait()

    def look_now(self) -> None:
        """While the server is away."""
        self._wanted.set()

    async def found(self) -> JoinedServer:
        """If it is away, after one look for it."""
        if self.server is None and not self.closed_by:
            self.look_now()
            await self._looked.wait()
        if self.server is None:
            raise duplicate(self.closed_by or self._why_away)
        return self.server

    def close(self, error: Error) -> None:
        if self.closed_by is None:
            self.closed_by, server, self.server = error, self.server, None
            if server:
                server.end_calls(error)
            self._end_look()
            self._listener.closed(error)

    def welcomed(self, server: JoinedServer, welcome: to_server.Welcome) -> None:
        if self.closed_by:
            return
        is_first, self.server, self.latest = self.latest is None, server, server
        if self._trusted_user is None:
            self._trusted_user = server.user
        self._end_look()
        self._listener.joined(server, welcome.memory_limit, is_first=is_first)

    def told(self, news: News) -> None:
        self._listener.told(news)

    def parted(self, server: JoinedServer, error: Error) -> None:
        if self.closed_by or self.latest is None:
            self.close(error)
        elif server is not self.server:
            self._why_away = error if isinstance(error, ClosedError) else ClosedError(str(error))
            self._end_look()
            self._listener.not_found(self._why_away)
        elif self.rejoins and isinstance(error, ClosedError) and error.transient:
            self.server, self._why_away = None, error
            self._listener.lost(server, error)
        else:
            final = ClosedError(str(error))
            final.__cause__ = error.__cause__
            self.close(final)

    def _end_look(self) -> None:
        self._looked.set()
        self._wanted, self._looked = anyio.Event(), anyio.Event()
