"""An execution lends its urgency to those that it waits for. Each function returns those whose urgency it changed."""

from collections.abc import Iterable

from nnsched._scheduling.state import ScheduledExecution


def lend(lender: ScheduledExecution) -> list[ScheduledExecution]:
    return _settle(lender.producers)


def take_back(lender: ScheduledExecution) -> list[ScheduledExecution]:
    """The lender has ended. Those that ran on its urgency fall back to the next best claim."""
    for producer in lender.producers:
        assert producer.consumers is not None
        producer.consumers.discard(lender)
    return _settle(lender.producers)


def _settle(producers: Iterable[ScheduledExecution]) -> list[ScheduledExecution]:
    changed, pending = dict[ScheduledExecution, None](), list(producers)
    while pending:
        producer = pending.pop()
        urgency = -producer.request.priority, producer.deadline
        if producer.consumers and producer.consumers.items:
            urgency = min(urgency, producer.consumers.entries[0][0][0])
        if producer.live and urgency != producer.urgency:
            producer.urgency, changed[producer] = urgency, None
            for earlier in producer.producers:
                producer.wait_for(earlier)
            pending += producer.producers
    return list(changed)
