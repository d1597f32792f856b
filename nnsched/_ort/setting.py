"""On what terms sessions are hosted."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nnsched import _notice
from nnsched._ort.plain import PlainSessions

if TYPE_CHECKING:  # a program may import the engine and never make a session, so it is spared the runtime's imports
    from nnsched._api.blocking import BlockingRuntime

# With any other option of a compile, the caller has asked for nnsched's own reading of the model.
_EXACT_OPTIONS = {"name", "priority", "preference", "max_queued", "cache_token", "timeout"}
_listed: dict[str, PlainSessions] = {}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Setting:
    """With no `runtime`, sessions go to the server. `socket` is where `exec` found it, and `timeout` is for each run.

    Under `exec` the program has not asked for nnsched, so it is told nothing, and gets no runtime of its own. A session
    that `must_be_hosted` raises, where another would stay plain.
    """

    runtime: "BlockingRuntime | None" = None
    compile_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    socket: str | None = None
    timeout: float | None = None
    must_be_hosted: bool = False

    @property
    def is_under_exec(self) -> bool:
        return self.socket is not None

    @property
    def is_exact(self) -> bool:
        return self.compile_options.keys() <= _EXACT_OPTIONS

    @property
    def plain_sessions(self) -> PlainSessions:
        path = self.socket
        if self.runtime or path is None:
            from nnsched._ort import runtimes

            path = os.fspath(runtimes.socket_of(self))
        return _listed.setdefault(path, PlainSessions(lambda fields: _notice.send(path, fields)))


in_force: list[Setting] = []  # the last holds, for the whole process
