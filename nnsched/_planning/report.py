"""A plan as its user sees it."""

import collections
import dataclasses
from collections.abc import Container, Iterable

from nnsched._graph import Operation
from nnsched._planning.plan import Choice, Plan, Trial
from nnsched._text import format_table, printable_lines

_TYPES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class StepReport:
    """Operations that run together on one device. `after` numbers the steps whose outputs it reads.

    It was prepared for `threads` threads, and a job may get another number. It runs for up to `max_batch` rows of
    waiting requests at once. If it is part of an If or a Loop that the runtime runs itself, `subgraph` is the path to
    its body, such as "Loop 3/body".

    `inexact` has the operations that its device is known to compute otherwise than the format's home engine, each with
    what differs. They are there because the caller insisted, or because no other device runs them.

    A function `keeps_state`, and so may a whole model. A run of it that has started is never repeated.

    `operations` leaves out `Constant` nodes, which count as weights, and operations that no output needs. A call of a
    local function is one operation, and so is an If, a Loop or a Scan with its bodies.

    `cache_token` is the 32 bytes that name it in the cache, or None if there is no cache. `from_cache` says that its
    driver loaded a compiled form from there, rather than compiling it again.
    """

    device: str
    operations: tuple[Operation, ...] = dataclasses.field(repr=False)
    after: tuple[int, ...]
    reason: str
    cache_token: bytes | None
    from_cache: bool
    threads: int
    max_batch: int
    subgraph: str
    inexact: tuple[tuple[Operation, str], ...] = dataclasses.field(default=(), repr=False)
    keeps_state: bool = False


@dataclasses.dataclass(frozen=True)
class PlanReport:
    """The steps of a model, each after those that it reads from. `str(plan)` is a table that says why.

    `replicas` has the steps again for each further device that shares the requests, with those that it can run placed
    there. `unused` says why each other device gets none. `basis` says how the plan was chosen, and `trials` has each
    plan that was measured: its `name`, its `seconds` for a request, and the `verdict`. `failures` says what went wrong
    with the devices that it avoids.
    """

    steps: tuple[StepReport, ...]
    replicas: tuple[tuple[StepReport, ...], ...] = ()
    basis: str = ""
    trials: tuple[Trial, ...] = ()
    failures: tuple[str, ...] = ()
    unused: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        rows = [("step", "device", "after", "threads", "batch", "operations", "why")]
        for copy, steps in enumerate((self.steps, *self.replicas)):
            for number, step in enumerate(steps):
                if copy and step.device == self.steps[number].device:
                    continue
                after, sizes = ",".join(map(str, step.after)) or "-", (str(step.threads), str(step.max_batch))
                why = [step.reason]
                if step.from_cache:
                    why.append("from the cache")
                rows.append((str(number), step.device, after, *sizes, _summary(step), "; ".join(why)))
        times = [
            (each.name, f"{each.seconds * 1000:.2f}" if each.seconds else "-", each.verdict) for each in self.trials
        ]
        notes = [f"Placed {self.basis}.", *(f"Fell back, as {failure}" for failure in self.failures)]
        owners = dict.fromkeys(step.subgraph.rpartition("/")[0] for step in self.steps if step.subgraph)
        if owners:
            notes.append(f"The runtime runs {', '.join(owners)} itself, as no better device takes all of it.")
        notes += [_caution(number, step) for number, step in enumerate(self.steps) if step.inexact]
        notes += [f"Not on {device}, as {why}." for device, why in self.unused.items()]
        measured = [format_table([("measured", "ms", "verdict"), *times])] if times else []
        return "\n\n".join([format_table(rows), printable_lines(notes), *measured])


def report_on(
    choice: Choice, *, max_batch: int, cached: Container[int], remembered: bool, failures: Iterable[str]
) -> PlanReport:
    """`cached` has the steps that were prepared from the cache."""
    basis = f"{choice.basis}, in an earlier compile" if remembered and choice.trials else choice.basis
    return PlanReport(_steps(choice.plan, max_batch, cached), (), basis, tuple(choice.trials), tuple(failures))


def _steps(plan: Plan, max_batch: int, cached: Container[int]) -> tuple[StepReport, ...]:
    """Only those that devices run. To wait for an If or a Loop is to wait for the steps of its bodies."""
    predecessors = plan.predecessors()
    owners = {inner: number for number, step in enumerate(plan.steps) for body in step.bodies for inner in body}
    on_devices = [number for number, step in enumerate(plan.steps) if step.device]
    places = {number: place for place, number in enumerate(on_devices)}

    def parts(number: int) -> list[int]:
        inner = [step for body in plan.steps[number].bodies for step in body]
        return [place for step in inner for place in parts(step)] if inner else [places[number]]

    def after(number: int) -> tuple[int, ...]:
        if not predecessors[number] and number in owners:
            return after(owners[number])
        return tuple(sorted(place for earlier in predecessors[number] for place in parts(earlier)))

    def report(number: int) -> StepReport:
        step = plan.steps[number]
        return StepReport(
            device=step.device,
            operations=step.operations,
            after=after(number),
            reason="; ".join([*(reason.value for reason in step.reasons), *step.obstacles]),
            cache_token=step.token,
            from_cache=number in cached,
            threads=step.threads,
            max_batch=max_batch if step.batches else 1,
            subgraph=step.subgraph,
            inexact=step.inexact,
            keeps_state=step.keeps_state,
        )

    return tuple(map(report, on_devices))


def _caution(number: int, step: StepReport) -> str:
    (first, _), others = step.inexact[0], len(step.inexact) - 1
    which = f"{first} and {others} more" if others else first
    what = ", ".join(dict.fromkeys(what for _, what in step.inexact))
    return f"Step {number} is inexact: for {which}, {step.device} may differ from the home engine in {what}."


def _summary(step: StepReport) -> str:
    counts = collections.Counter(operation.type for operation in step.operations)
    shown = [name for name, _ in counts.most_common(_TYPES_SHOWN)]
    if len(counts) > _TYPES_SHOWN:
        shown.append("...")
    where = f" in {step.subgraph}" if step.subgraph else ""
    return f"{len(step.operations)} ({', '.join(shown) or 'only copies to outputs'}){where}"
