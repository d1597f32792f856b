"""The jobs in a runtime's trace, each with the streams that it worked for.

The trace says where and when a job ran or was paused, and for which model. Streams may share a model, so that does not
tell whose job it was. But each request's timing has the start and the end of its steps, as the worker saw them. Those
differ from the job's only by the time that a message takes, so a job belongs to the step that is nearest in time.
"""

import bisect
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from nnsched._loadtest.traffic import Span
from nnsched._timing import Timing

# Seconds by which a step may seem to start before its job: a worker goes on to a job that was sent ahead unasked.
_EARLIEST = 0.05


@dataclasses.dataclass
class _Job:
    """It has several `spans` if it was paused."""

    model: str
    device: str
    spans: list[Span]

    @property
    def start(self) -> float:
        return self.spans[0].start

    @property
    def end(self) -> float:
        return self.spans[-1].end


class StreamSteps:
    """The steps that the streams' requests have run. Those of one batch have the same times, and so count as one."""

    def __init__(self) -> None:
        # By model and device, and then by start and end.
        self._streams: dict[tuple[str, str], dict[tuple[float, float], set[str]]] = collections.defaultdict(dict)

    def add(self, stream: str, model: str, timing: Timing) -> None:
        for step in timing.steps:
            self._streams[model, step.device].setdefault((step.start, step.end), set()).add(stream)

    def spans_in(self, trace: Path, users: Mapping[str, Sequence[str]]) -> list[Span]:
        """In the order of their starts. `users` has each model's streams.

        A job whose request has told nothing of its steps, as when it has failed, is given all its model's streams.
        """
        jobs = _jobs_in(trace)
        owners = self._owners(jobs)
        spans = []
        for number, job in enumerate(jobs):
            streams = tuple(each for each in users[job.model] if number not in owners or each in owners[number])
            spans += [span._replace(streams=streams) for span in job.spans]
        return sorted(spans, key=lambda span: span.start)

    def _owners(self, jobs: list[_Job]) -> dict[int, set[str]]:
        """By each job's place in the list. The nearest pairs are made first, and no step is in two."""
        in_order = {place: sorted(steps) for place, steps in self._streams.items()}
        pairs = []
        for number, job in enumerate(jobs):
            place = job.model, job.device
            steps = in_order.get(place, [])
            first, last = bisect.bisect(steps, (job.start - _EARLIEST,)), bisect.bisect(steps, (job.end,))
            for start, end in steps[first:last]:
                if end >= job.start:
                    pairs.append((abs(start - job.start) + abs(end - job.end), number, place, (start, end)))
        owners, taken = {}, set()
        for _, number, place, step in sorted(pairs):
            if number not in owners and (place, step) not in taken:
                owners[number] = self._streams[place][step]
                taken.add((place, step))
        return owners


def _jobs_in(trace: Path) -> list[_Job]:
    """The trace is Chrome's JSON, in which "M" names a track and "X" is a span. Only a job's spans have a `step`."""
    events = msgspec.json.decode(trace.read_bytes())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M" and "args" in each}
    jobs: list[_Job] = []
    latest: dict[tuple[int, str], _Job] = {}  # by track and model
    for event in events:
        if event["ph"] != "X" or "step" not in event["args"]:
            continue
        model = event["args"]["model"]
        span = Span(
            device=tracks[event["pid"]],
            worker=tracks[event["tid"]],
            streams=(),
            start=event["ts"] / 1e6,
            end=(event["ts"] + event["dur"]) / 1e6,
            is_pause=event["name"] != model,
        )
        job = latest.get((event["tid"], model))
        if job and job.end == span.start and (span.is_pause or job.spans[-1].is_pause):
            job.spans.append(span)
        else:
            jobs.append(_Job(model, span.device, [span]))
            latest[event["tid"], model] = jobs[-1]
    return jobs
