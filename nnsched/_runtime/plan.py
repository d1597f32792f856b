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
    cache_token: bytes | None = None
    from_cache: bool = False
    threads: int = 1
    max_batch: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps of a model, each after those that it reads from. `str(plan)` is a table."""

    steps: tuple[Step, ...]

    def __str__(self) -> str:
        rows = [("step", "device", "after", "threads", "batch", "operations", "why")]
        for number, step in enumerate(self.steps):
            after, sizes = ",".join(map(str, step.after)) or "-", (str(step.threads), str(step.max_batch))
            rows.append((str(number), step.device, after, *sizes, _summary(step), step.reason))
        return format_table(rows)


def describe_plan(planned: messages.Planned, program: Program) -> Plan:
    return Plan(
        tuple(
            Step(step.device, step.operations, after, step.reason, threads=stage.threads, max_batch=stage.max_rows)
            for step, after, stage in zip(planned.steps, program.after, program.route.stages, strict=True)
        )
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _summary(step: Step) -> str:
    counts = collections.Counter(operation.type for operation in step.operations)
    shown = [name for name, _ in counts.most_common(_TYPES_SHOWN)] + ["..."] * (len(counts) > _TYPES_SHOWN)
    return f"{len(step.operations)} ({', '.join(shown) or 'only copies to outputs'})"
