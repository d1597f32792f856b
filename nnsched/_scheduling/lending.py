"""While an urgent execution waits for another, that one runs just as urgently. It still expires at its own deadline.

Each function returns the executions whose urgency it has changed.
"""

from collections.abc import Iterable

from nnsched._scheduling.state import ScheduledExecution


def lend(lender: ScheduledExecution) -> list[ScheduledExecution]:
    return _settle(lender.producers)


def take_back(lender: ScheduledExecution) -> list[ScheduledExecution]:
    """The lender has ended. Its producers fall back to their own urgency, or to that of their next consumer."""
    for producer in lender.producers:
        assert producer.consumers is not None
        producer.consumers.discard(lender)
    return _settle(lender.producers)


def _settle(producers: Iterable[ScheduledExecution]) -> list[ScheduledExecution]:
    changed: dict[ScheduledExecution, None] = {}
    pending = list(producers)
    while pending:
        producer = pending.pop()
        urgency = -producer.request.priority, producer.deadline
        if producer.consumers and producer.consumers.items:
            (most_urgent, _), _, _ = producer.consumers.entries[0]
            urgency = min(urgency, most_urgent)
        if producer.live and urgency != producer.urgency:
            producer.urgency = urgency
            changed[producer] = None
            for earlier in producer.producers:
                producer.wait_for(earlier)  # which ranks it anew among that one's consumers
            pending += producer.producers
    return list(changed)
