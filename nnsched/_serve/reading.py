"""Reads what one program sends, at a pace that leaves the event loop to the others as well."""

import contextlib
import gc
import socket
import time
from collections.abc import Callable, Iterator

import anyio

from nnsched._protocol import to_server
from nnsched._protocol.async_end import AsyncEnd
from nnsched._protocol.link import Link, Packet
from nnsched._serve.allowance import Allowance

BEHIND = 4 << 20  # bytes. With so many unsent to it, a program gets no more of its log and its trace.
_TOO_FAR_BEHIND = 5 << 20  # With so many, nothing is read from it, since each message could add an answer.
READ_SIZE, _READ_SIZE_IN_A_FLOOD = 4096, 512
_MOST_TURNS_TO_CATCH_UP = 1024  # which empty a socket
_SECONDS_BETWEEN_LOOKS = 0.02
_FAIR_TURN = 0.001  # seconds of the loop. What a turn takes beyond this comes out of the program's allowance.
_BURST = 0.1  # the seconds that an allowance holds
_SHARE_FOR_DECODING, _SHARE_FOR_ANSWERS = 0.005, 0.05
_LONGEST_REST, _LONGEST_REST_FROM_ANSWERS = 10.0, 1.0  # a program waits 2 s for an answer


class ProgramReader:
    """`questions` is the server's end of the socket for those, and `answer` gives the answer to one."""

    def __init__(
        self, link: Link, questions: socket.socket, answer: Callable[[to_server.Question], to_server.Answer]
    ) -> None:
        self._link, self._answer = link, answer
        self.questions = AsyncEnd(questions, to_server.Question, read_size=32, largest=64)
        self._for_decoding = Allowance(_BURST, per_second=_SHARE_FOR_DECODING)
        self._for_answers = Allowance(_BURST, per_second=_SHARE_FOR_ANSWERS)

    async def read_messages(self) -> None:
        """Returns when the program has gone."""
        end = self._link.end
        while await self._link.read(until=lambda: end.framer.is_flooded or end.unsent_bytes > _TOO_FAR_BEHIND):
            if not await self._read_in_small_turns():
                return

    async def _read_in_small_turns(self) -> bool:
        """Until there is nothing to read. Gives whether more may come."""
        end, framer = self._link.end, self._link.end.framer
        packets: list[Packet[to_server.FromProgram]] = []
        while framer.is_amid_a_large_message or end.is_readable():
            await _until_it_reads(end)
            if framer.is_amid_a_large_message:
                await end.wait_readable()
            size = READ_SIZE if framer.is_amid_a_large_message else _READ_SIZE_IN_A_FLOOD
            with _timed_turn() as start:
                if not end.receive(packets.append, size):
                    return False
                rest = _charge(self._for_decoding, since=start)
            while packets:
                self._link.take(packets.pop(0))
            await anyio.sleep(min(rest, _LONGEST_REST))
        await _until_it_reads(end)
        return True

    async def answer_questions(self) -> None:
        """Each after all that the program has sent before it."""
        asked: list[to_server.Question] = []
        while self.questions.receive(asked.append):
            while asked:
                for _ in range(_MOST_TURNS_TO_CATCH_UP):
                    if not self._link.end.is_readable():
                        break
                    await anyio.lowlevel.checkpoint()
                with _timed_turn() as start:
                    self._link.flush()
                    self.questions.send(self._answer(asked.pop(0)))
                    rest = _charge(self._for_answers, since=start)
                await anyio.sleep(min(rest, _LONGEST_REST_FROM_ANSWERS))
            await _until_it_reads(self.questions)
            await self.questions.wait_readable()


async def _until_it_reads(end: AsyncEnd) -> None:
    while end.unsent_bytes > _TOO_FAR_BEHIND:
        await anyio.sleep(_SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def _timed_turn() -> Iterator[float]:
    """Gives its start. Garbage waits until its end: a collection goes over every program's objects, and a few of them
    would cost whichever program they fell on seconds of rest.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield time.thread_time()
    finally:
        if was_collecting:
            gc.enable()


def _charge(allowance: Allowance, *, since: float) -> float:
    """Gives the seconds to rest. By processor time, so that no program pays for when the kernel ran something else."""
    excess = time.thread_time() - since - _FAIR_TURN
    return allowance.spend(excess) if excess > 0 else 0.0
