"""A plan as the caller sees it."""

import collections
import dataclasses
from collections.abc import Sequence

from nnsched._graph import Operation
from nnsched._runtime.program import Program
from nnsched._workers import messages

_TYPES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Step:
    """Operations that run together on one device. `after` numbers the steps whose outputs it reads.

    It runs on `threads` threads, for up to `max_batch` rows of waiting requests at once.
    """

    device: str
    operations: tuple[Operation, ...] = dataclasses.field(repr=False)
    after: tuple[int, ...]
    reason: str
    cache_token: bytes | None
    from_cache: bool
    threads: int
    max_batch: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps of a model, each after those that it reads from. `str(plan)` is a table that says why.

    `replicas` are further sets of steps that share the requests. `basis` says how the plan was chosen, and `trials`
    has each plan that was measured: its `name`, its `seconds` for a request, and the `verdict`.
    """

    steps: tuple[Step, ...]
    replicas: tuple[tuple[Step, ...], ...] = ()
    basis: str = ""
    trials: tuple[messages.Trial, ...] = ()

    def __str__(self) -> str:
        rows = [("step", "device", "after", "threads", "batch", "operations", "why")]
        for copy, steps in enumerate((self.steps, *self.replicas)):
            for number, step in enumerate(steps):
                after, sizes = ",".join(map(str, step.after)) or "-", (str(step.threads), str(step.max_batch))
                why = "; ".join([step.reason, *["replica"] * bool(copy), *["from the cache"] * step.from_cache])
                rows.append((str(number), step.device, after, *sizes, _summary(step), why))
        times = [
            (each.name, f"{each.seconds * 1000:.2f}" if each.seconds else "-", each.verdict) for each in self.trials
        ]
        measured = [format_table([("measured", "ms", "verdict"), *times])] if times else []
        return "\n\n".join([format_table(rows), f"Placed {self.basis}.", *measured])


def describe_plan(
    choice: messages.Choice, programs: list[Program], cached: list[set[int]], *, remembered: bool
) -> Plan:
    """`cached` has, for each program, the steps that were prepared from the cache."""
    first, *replicas = (
        tuple(
            Step(step.device, step.operations, after, step.reason, step.token, n in warm, stage.threads, stage.max_rows)
            for n, (step, after, stage) in enumerate(zip(plan.steps, program.after, program.route.stages, strict=True))
        )
        for plan, program, warm in zip(choice.plans, programs, cached, strict=True)
    )
    basis = f"{choice.basis}, in an earlier compile" if remembered and choice.trials else choice.basis
    return Plan(first, tuple(replicas), basis, tuple(choice.trials))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _summary(step: Step) -> str:
    counts = collections.Counter(operation.type for operation in step.operations)
    shown = [name for name, _ in counts.most_common(_TYPES_SHOWN)] + ["..."] * (len(counts) > _TYPES_SHOWN)
    return f"{len(step.operations)} ({', '.join(shown) or 'only copies to outputs'})"
