"""How many connections each process and each user may have. None can use up another's."""

import collections
import contextlib
from collections.abc import Iterator

from nnsched._os.sockets import Peer

MOST_FOR_A_PROCESS, MOST_FOR_A_USER = 32, 256


class ConnectionCounts:
    """A connection counts from the moment at which it is accepted, so one that never says anything counts too."""

    def __init__(self) -> None:
        self._by_process: collections.Counter[int] = collections.Counter()
        self._by_user: collections.Counter[int] = collections.Counter()

    def objection(self, peer: Peer) -> str | None:
        # The processes of another namespace cannot be told apart.
        if peer.pid and self._by_process[peer.pid] >= MOST_FOR_A_PROCESS:
            return f"this process has {MOST_FOR_A_PROCESS} connections to it already; share one runtime"
        if self._by_user[peer.user] >= MOST_FOR_A_USER:
            return f"user {peer.user} has {MOST_FOR_A_USER} connections to it already"
        return None

    @contextlib.contextmanager
    def counting(self, peer: Peer) -> Iterator[None]:
        counts = (self._by_process, peer.pid), (self._by_user, peer.user)
        for counter, key in counts:
            counter[key] += 1
        try:
            yield
        finally:
            for counter, key in counts:
                counter[key] -= 1
                if not counter[key]:
                    del counter[key]
