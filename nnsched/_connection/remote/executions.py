"""A program's executions, while its server has them."""

import itertools
import time
from collections.abc import Mapping, Sequence

import msgspec

from nnsched._errors import DeadlineMissedError, DependencyError, Error, StateLostError, duplicate
from nnsched._memory.values import Ticket
from nnsched._protocol import to_server
from nnsched._protocol.client import Content, ExecutionListener, Request, StreamHandle, Success
from nnsched._protocol.link import Link
from nnsched._protocol.messages import Failure
from nnsched._timing import Timing

# The server says whether a deadline was met. If it is silent so long after one, it has been stopped, or hangs.
_SECONDS_OF_SILENCE = 0.25
_LONGEST_REASON = 8192  # for the server's log. A fence may fail with any exception of the caller's.


class RemoteStream(StreamHandle):
    """A server hears of it with its first request. Until it has moved, any other server can do so as well."""

    def __init__(self, carry: Mapping[str, str], initial: Mapping[str, Content]) -> None:
        self.carry, self.initial = carry, initial
        self.ticket: Ticket | None = None  # under which a server keeps its values
        self.under_way = 0  # its executions which that server has not ended
        self.may_have_moved = False

    def check_not_lost(self) -> None:
        """For a server that does not have it."""
        if self.may_have_moved:
            raise StateLostError("a state was lost with the server that held it; call its reset() to start again")


class _Sent(msgspec.Struct):
    """Errors stay here, since they may hold the caller's own as their causes."""

    submitted: float
    deadline: float
    listener: ExecutionListener | None
    stream: RemoteStream | None
    producers: Sequence["_Sent"] = ()
    stopped_by: Error | None = None
    error: Error | None = None


class RemoteExecutions:
    def __init__(self, link: Link) -> None:
        self._link, self._loans = link, link.loans
        self._sent: dict[int, _Sent] = {}
        self._streams = itertools.count(-1, -1)

    def submit(self, model: int, request: Request, listener: ExecutionListener) -> None:
        stream = request.stream if isinstance(request.stream, RemoteStream) else None
        ticket = self._ticket_of(stream, model) if stream else None
        message = to_server.Submit(
            model=model,
            execution=request.execution,
            submitted=request.submitted,
            priority=request.priority,
            deadline=request.deadline,
            inputs=self._loans.lend_all(request.inputs),
            after_fence=request.after_fence,
            loop_timeout=request.loop_timeout,
            producers=request.producers,
            pending=dict(request.pending) if request.pending else None,
            fences=request.fences,
            targets=dict(request.targets) if request.targets else None,
            replaces=request.replaces,
            label=request.label,
            stream=ticket,
            is_deadline_fixed=request.is_deadline_fixed,
        )
        self._link.send(message)
        sent = self._sent[request.execution] = _Sent(request.submitted, request.deadline, listener, stream)
        if request.producers:
            sent.producers = [self._sent[number] for number in request.producers]
        if stream:
            stream.under_way += 1

    def _ticket_of(self, stream: RemoteStream, model: int) -> int:
        if stream.ticket is None or stream.ticket.lender is not self._loans:
            stream.check_not_lost()
            initial, number = self._loans.lend_all(stream.initial), next(self._streams)
            self._link.send(to_server.OpenStream(number, model, dict(stream.carry), initial))
            stream.ticket, stream.under_way = Ticket(self._loans, number), 0
        return stream.ticket.number

    def settle(self, stream: RemoteStream, execution: int, *, is_accepted: bool) -> None:
        """If no request waits for it, it can go with the next one."""
        if stream.ticket and stream.ticket.lender is self._loans:
            send = self._link.send if stream.under_way else self._link.post
            send(to_server.Settle(stream.ticket.number, execution, is_accepted))

    def fence_signalled(self, execution: int, inputs: Mapping[str, Content]) -> None:
        try:
            self._link.send(to_server.Signal(execution, self._loans.lend_all(inputs)))
        except Error as error:
            self.stop(execution, error)

    def stop(self, execution: int, error: Error) -> None:
        """The server decides whether it is too late for that, since other executions may wait for this one."""
        sent = self._sent.get(execution)
        if sent and not sent.stopped_by:
            sent.stopped_by = error
            self._link.send(to_server.Stop(execution, Failure(type(error).__name__, str(error)[:_LONGEST_REASON])))

    def started(self, execution: int) -> None:
        sent = self._sent.get(execution)
        if sent and sent.listener:
            sent.listener.started()

    def ended(self, message: to_server.Succeeded | to_server.Failed) -> None:
        outcome: Success | Error
        sent = self._sent.get(message.execution)
        if isinstance(message, to_server.Succeeded):
            outcome = Success(self._loans.borrow_all(message.outputs), message.timing)
        elif sent:
            outcome = _error_of(sent, message.fault)
        if sent:
            self._end(message.execution, outcome)
        self._loans.give_back(to_server.RECEIPTS + message.execution)

    def expire(self) -> None:
        """Those that the server should have ended by now."""
        now = time.monotonic()
        overdue = [number for number, sent in self._sent.items() if sent.deadline < now - _SECONDS_OF_SILENCE]
        if overdue:
            self._link.catch_up()  # their answers may be here, unread
        for number in overdue:
            sent = self._sent.get(number)
            if sent and now - sent.submitted > _SECONDS_OF_SILENCE:
                message = "a request missed its deadline, and the server has said nothing of it"
                missed = DeadlineMissedError(message, timing=Timing(now - sent.submitted, 0.0, ()))
                self.stop(number, missed)
                if sent.stream:  # the server may have ended it well, with the news on its way
                    self.settle(sent.stream, number, is_accepted=False)
                self._end(number, missed)

    def end_all(self, error: Error) -> None:
        """The latest first, so that none ends for the failure of one that it waits for."""
        while self._sent:
            self._end(next(reversed(self._sent)), duplicate(error))

    def _end(self, execution: int, outcome: Success | Error) -> None:
        sent = self._sent.pop(execution)
        if sent.stream:
            sent.stream.under_way -= 1
            sent.stream.may_have_moved |= isinstance(outcome, Success)
        sent.error = duplicate(outcome) if isinstance(outcome, Error) else None
        listener, sent.listener, sent.producers, sent.stream = sent.listener, None, (), None
        assert listener is not None
        listener.ended(outcome)


def _error_of(sent: _Sent, fault: to_server.Fault | None) -> Error:
    if fault is None:
        assert sent.stopped_by is not None
        return sent.stopped_by
    error = fault.error()
    if isinstance(error, DependencyError):
        error.__cause__ = next((each.error for each in sent.producers if each.error), None)
    return error
