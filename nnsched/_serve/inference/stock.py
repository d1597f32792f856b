"""Something of which clients share a fixed amount, such as bytes or places.

One rule divides it: a connection may take more while that, what it holds, what its client holds and what all hold add
up to no more than the capacity. So one connection gets a third at most, and one client a half, and there is room at
once for a client that holds nothing.
"""

import asyncio
import collections
from collections.abc import Hashable

from nnsched._serve.inference.clients import Client, Connection


class Claim:
    """The amount that one request, or one thing such as a sequence, holds of a stock."""

    def __init__(self, stock: "Stock", connection: Connection) -> None:
        self.connection, self.amount, self._stock = connection, 0, stock

    def resize(self, amount: int) -> None:
        """It takes the amount even if there is no room. That is for what exists already, and so cannot wait."""
        change, self.amount = amount - self.amount, amount
        if change:
            self._stock.count(self.connection, change)

    def release(self) -> None:
        self.resize(0)

    async def grow_to(self, amount: int) -> None:
        """It waits for room, behind its connection's earlier claims, and holds nothing meanwhile."""
        self.release()
        await self._stock.wait_for_room(self, amount)

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


_Waiters = collections.OrderedDict[Claim, tuple[int, asyncio.Future[None]]]


class Stock:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.total, self.waiting = capacity, 0, 0
        self._held: dict[Hashable, int] = {}  # by each connection, and by each client
        self._lines: dict[Client, dict[Connection, _Waiters]] = {}

    def claim(self, connection: Connection, amount: int = 0) -> Claim:
        claim = Claim(self, connection)
        claim.resize(amount)
        return claim

    def has_room(self, connection: Connection, amount: int) -> bool:
        # One that could never fit has to go some time.
        amount = min(amount, max(1, self.capacity // 4))
        return self._held.get(connection, 0) + amount <= self._room_for(connection.client)

    def is_overdrawn_by(self, claim: Claim) -> bool:
        """Whether it has taken its client so far past its half that others would lack room."""
        held = self._held.get(claim.connection.client, 0)
        return held > claim.amount and held > self.capacity * 3 // 4

    def is_in_the_way(self, connection: Connection) -> bool:
        """Whether it holds some, while its own client is waiting, or one that holds no more."""
        own = self._held.get(connection.client, 0)
        return connection in self._held and any(self._held.get(client, 0) <= own for client in self._lines)

    def greediest(self) -> Connection:
        """The connection that holds most, of the client that holds most."""
        connections = (each for each in self._held if isinstance(each, Connection))
        return max(connections, key=lambda each: (self._held[each.client], self._held[each]))

    def count(self, connection: Connection, change: int) -> None:
        self.total += change
        for holder in connection, connection.client:
            amount = self._held.pop(holder, 0) + change
            if amount:
                self._held[holder] = amount
        if change < 0 and self.waiting:
            self._let_in()

    async def wait_for_room(self, claim: Claim, amount: int) -> None:
        connection = claim.connection
        if connection not in self._lines.get(connection.client, ()) and self.has_room(connection, amount):
            claim.resize(amount)
            return
        turn = asyncio.get_running_loop().create_future()
        self._lines.setdefault(connection.client, {}).setdefault(connection, _Waiters())[claim] = amount, turn
        self.waiting += 1
        try:
            await asyncio.shield(turn)  # so that it is done only if it has had its room
        except asyncio.CancelledError:
            if turn.done():
                claim.release()
            else:
                self._leave_line(claim)
                self._let_in()
            raise

    def _room_for(self, client: Client) -> int:
        return self.capacity - self.total - self._held.get(client, 0)

    def _let_in(self) -> None:
        while first := self._first_with_room():
            claim, (amount, turn) = first
            self._leave_line(claim)
            claim.resize(amount)
            turn.set_result(None)

    def _first_with_room(self) -> tuple[Claim, tuple[int, asyncio.Future[None]]] | None:
        for client, lines in self._lines.items():
            if self._room_for(client) <= 0:
                continue
            for connection, waiters in lines.items():
                claim, (amount, turn) = next(iter(waiters.items()))
                if self.has_room(connection, amount):
                    return claim, (amount, turn)
                if connection not in self._held:  # it is not to be overtaken for good by its client's smaller ones
                    break
        return None

    def _leave_line(self, claim: Claim) -> None:
        """Its connection and its client go to the back, so that all take turns."""
        self.waiting -= 1
        lines = self._lines.pop(claim.connection.client)
        waiters = lines.pop(claim.connection)
        del waiters[claim]
        if waiters:
            lines[claim.connection] = waiters
        if lines:
            self._lines[claim.connection.client] = lines
