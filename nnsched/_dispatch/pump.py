"""Feeds the scheduler one event at a time, and keeps its clock."""

import collections
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from nnsched._errors import Error
from nnsched._loop import Alarm, Loop
from nnsched._observing.log import Log, report_fault
from nnsched._scheduling import events
from nnsched._scheduling.scheduler import Scheduler

Command = TypeVar("Command", bound=events.Command)


class Pump:
    """If the scheduler raises, nothing can be trusted any more: `fail` is called, and the pump stops."""

    def __init__(self, loop: Loop, log: Log, scheduler: Scheduler, *, fail: Callable[[BaseException], None]) -> None:
        self._log, self._fail = log, fail
        self._performers: dict[type, Callable[[Any, float], None]] = {}
        self._on_fault: dict[type, Callable[[Any, Exception], None] | None] = {}
        self._scheduler = scheduler
        self._events: collections.deque[events.Event] = collections.deque()
        self._is_busy = False
        self._alarm, self._alarm_time = Alarm(loop, self._ring), math.inf
        self._catch_up: Callable[[], None]

    def on(
        self,
        kind: type[Command],
        perform: Callable[[Command, float], None],
        contain: Callable[[Command, Exception], None] | None = None,
    ) -> None:
        """`perform` gets each such command, and the time. If it raises, `contain` is to end whatever that was about."""
        self._performers[kind], self._on_fault[kind] = perform, contain

    def is_quiet(self) -> bool:
        return self._scheduler.is_quiet(time.monotonic())

    def is_crowded(self) -> bool:
        return self._scheduler.is_crowded()

    def tell(self, event: events.Event) -> None:
        # Performing a command may settle a fence, and so come back here. That event waits its turn.
        self._events.append(event)
        if self._is_busy:
            return
        self._is_busy = True
        try:
            while self._events:
                now = time.monotonic()
                for command in self._scheduler.handle(self._events.popleft(), now):
                    try:
                        self._performers[type(command)](command, now)
                    except Exception as error:
                        self._contain(command, error)
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
            return  # it stays busy, so that no further event reaches the scheduler
        self._is_busy = False
        # An alarm that is too early only costs a wake-up, and moving it would cost something on every request.
        if self._scheduler.next_deadline < self._alarm_time:
            self._alarm_time = self._scheduler.next_deadline
            self._alarm.set(self._alarm_time)
        if self._log.waiting:
            self._log.flush()

    def _contain(self, command: events.Command, error: Exception) -> None:
        if not isinstance(error, Error):
            report_fault(f"nnsched failed on {type(command).__name__}", error)
        contain = self._on_fault[type(command)]
        if contain:
            contain(command, error)

    async def keep_time(self, catch_up: Callable[[], None]) -> None:
        """Send `TimePassed` whenever it is due.

        `catch_up` is to read the workers' waiting answers, so that none is killed because the event loop was blocked.
        """
        self._catch_up = catch_up
        await self._alarm.run()

    def _ring(self) -> None:
        if self._scheduler.is_about_to_kill(time.monotonic()):
            self._catch_up()
        self._alarm_time = math.inf
        self.tell(events.TimePassed())
