"""The figures of a load test. `--json` prints them as one object, with times in seconds and memory in bytes.

| Object | Its keys |
|---|---|
| The whole | `version` (1), `scenario`, `duration`, `passed`, `runs`, and `found` after a search |
| `found` | `stream`, `rate`, and `tried`, each with its `rate` and whether it `passed` |
| A run | `name`, `streams`, `device_use` (from 0 to 1), `memory` (`peak`, `steady`), `loading` |
| A stream | `name`, `sent`, `completed`, `throughput`, `latency` (`p50`, `p90`, `p99`, `max`), `share` of the cores |
| A stream's misses | `missed`, `miss_rate`, `misses` (by cause), `behind` (in all, by stream), the first `error` |
| A stream's verdict | `max_miss_rate`, `passed` |
| `loading` | `budget`, the workers' `peak`, `fits`, `models` |
| One of `models` | `streams`, `loads`, `unloads`, the `seconds` of its loads, and how long its requests `waited` |

What a baseline or another server cannot tell is null or empty.

Memory is that of all the processes, with shared pages counted once. It is sampled ten times a second while models are
loaded, and once a second under load. `peak` includes the loading, and `steady` is the median of the run's second half.

Streams that share a compiled model divide its `share` by an estimate, in which each request counts as long as the
quickest of its stream.
"""

import collections
import statistics
from typing import NamedTuple

import msgspec

from nnsched._arrays.percentiles import percentiles
from nnsched._loadtest.loading import Loading
from nnsched._loadtest.scenario import Scenario, Stream
from nnsched._loadtest.traffic import Run


class StreamSummary(msgspec.Struct, frozen=True):
    name: str
    sent: int
    completed: int
    throughput: float
    latency: dict[str, float | None]
    missed: int
    miss_rate: float
    misses: dict[str, int]
    max_miss_rate: float | None
    passed: bool
    error: str | None
    share: float | None
    behind: dict[str, float]


class Memory(msgspec.Struct, frozen=True):
    peak: int
    steady: int


class RunSummary(msgspec.Struct, frozen=True):
    name: str
    streams: list[StreamSummary]
    device_use: dict[str, float]
    memory: Memory | None
    loading: Loading | None = None


class Tried(msgspec.Struct, frozen=True):
    rate: float
    passed: bool


class Found(msgspec.Struct, frozen=True):
    stream: str
    rate: float | None
    tried: list[Tried]


class Summary(msgspec.Struct, frozen=True):
    version: int
    scenario: str
    duration: float
    passed: bool  # by the runtime; a baseline is not judged
    runs: list[RunSummary]
    found: Found | None


def summarise(name: str, scenario: Scenario, runs: list[Run], found: Found | None = None) -> Summary:
    summaries = [
        RunSummary(
            run.name, [_stream(scenario, each, run) for each in scenario.streams], run.use, _memory(run), run.loading
        )
        for run in runs
    ]
    return Summary(1, name, runs[0].duration, all(stream.passed for stream in summaries[0].streams), summaries, found)


def _memory(run: Run) -> Memory | None:
    if not run.memory:
        return None
    return Memory(max(run.loading_memory, *run.memory), statistics.median_low(run.memory[len(run.memory) // 2 :]))


def _stream(scenario: Scenario, stream: Stream, run: Run) -> StreamSummary:
    outcomes = run.outcomes[stream.name]
    good = [each for each in outcomes if each.miss is None]
    misses = collections.Counter(each.miss for each in outcomes if each.miss)
    rate = misses.total() / max(1, len(outcomes))
    limit = scenario.limit_of(stream)
    return StreamSummary(
        name=stream.name,
        sent=len(outcomes),
        completed=len(good),
        throughput=len(good) / max([run.duration, *(each.arrival + each.latency for each in good)]),
        latency=percentiles([each.latency for each in outcomes if each.has_result]),
        missed=misses.total(),
        miss_rate=rate,
        misses=dict(misses.most_common()),
        max_miss_rate=limit,
        passed=limit is None or rate <= limit,
        error=run.errors.get(stream.name),
        share=run.shares.get(stream.name),
        behind=dict(sorted(run.behind.get(stream.name, {}).items(), key=lambda pair: -pair[1])),
    )


def tables(summary: Summary) -> list[list[list[str]]]:
    """Those that have more than their headings."""
    all_tables = [table(summary) for table in (_streams, _delays, _devices, _memories, _loads)]
    return [rows for rows in all_tables if len(rows) > 1]


def _streams(summary: Summary) -> list[list[str]]:
    rows = [["stream", "served by", "sent", "done/s", "of cores", "p50 ms", "p99 ms", "max ms", "missed", "causes"]]
    for streams in zip(*(run.streams for run in summary.runs), strict=True):
        for run, stream in zip(summary.runs, streams, strict=True):
            times = [_milliseconds(stream.latency[key]) for key in ("p50", "p99", "max")]
            causes = ", ".join(f"{count} {cause}" for cause, count in stream.misses.items())
            counts = (
                str(stream.sent),
                f"{stream.throughput:.1f}",
                "-" if stream.share is None else f"{stream.share:.0%}",
            )
            rows.append([stream.name, run.name, *counts, *times, f"{stream.miss_rate:.1%}", causes])
    return rows


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"


def _delays(summary: Summary) -> list[list[str]]:
    rows = [["misses of", "were behind", "ms a miss"]]
    for stream in summary.runs[0].streams:
        rows += [[stream.name, other, f"{1000 * each / stream.missed:.1f}"] for other, each in stream.behind.items()]
    return rows


def _memories(summary: Summary) -> list[list[str]]:
    rows = [["memory", "served by", "MB"]]
    for kind in "peak", "steady":
        rows += [[kind, run.name, f"{getattr(run.memory, kind) / 1e6:.0f}"] for run in summary.runs if run.memory]
    return rows


def _loads(summary: Summary) -> list[list[str]]:
    rows, loading = [["model of", "loads", "unloads", "loading s", "requests waited s"]], summary.runs[0].loading
    if loading is None or loading.fits:
        return rows
    for each in loading.models:
        times = f"{each.seconds:.2f}", f"{each.waited:.2f}"
        rows.append([", ".join(each.streams), str(each.loads), str(each.unloads), *times])
    return rows


def _devices(summary: Summary) -> list[list[str]]:
    uses = [[name, run.name, f"{use:.0%}"] for run in summary.runs for name, use in run.device_use.items()]
    return [["device", "served by", "busy"], *uses]


class Finding(NamedTuple):
    text: str
    is_good: bool


def verdicts(summary: Summary) -> list[str]:
    return [finding.text for finding in findings(summary)]


def findings(summary: Summary) -> list[Finding]:
    """The sentences that sum it up: the first errors, whether the models fit, each miss limit, and the search."""
    judged, found = summary.runs[0], []
    for run in summary.runs:
        found += [Finding(f"{each.name} ({run.name}): {each.error}", False) for each in run.streams if each.error]
    if judged.loading:
        found.append(_about_memory(judged.loading))
    for stream in judged.streams:
        if stream.max_miss_rate is not None:
            found.append(_about_limit(stream, stream.max_miss_rate))
    if summary.found:
        found.append(_about_search(summary.found))
    return found


def _about_memory(loading: Loading) -> Finding:
    verb = "fit" if loading.fits else "do not all fit"
    use = f"their workers took up to {loading.peak / 1e6:.0f} MB of {loading.budget / 1e6:.0f}"
    return Finding(f"the models {verb} in memory at once: {use}", loading.fits)


def _about_limit(stream: StreamSummary, limit: float) -> Finding:
    verdict, relation = ("passed", "within") if stream.passed else ("FAILED", "over")
    missed = f"{stream.name} missed {stream.missed} of {stream.sent}"
    return Finding(f"{verdict}: {missed}, {relation} its limit of {limit * 100:g}%", stream.passed)


def _about_search(found: Found) -> Finding:
    failed = [each.rate for each in found.tried if not each.passed]
    if found.rate is None:
        return Finding(f"FAILED: the limits do not hold even with {found.stream} at {min(failed):g} a second", False)
    beyond = f"but not at {min(failed):g}" if failed else "the most that was tried"
    return Finding(f"passed: the limits hold with {found.stream} at {found.rate:g} a second, {beyond}", True)
