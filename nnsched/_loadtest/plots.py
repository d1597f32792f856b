"""The report's plots, as SVG. Colours come from the page's style sheet."""

import html
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnsched._loadtest.traffic import Outcome, Run, Span
from nnsched._text import printable

_WIDTH, _HEIGHT = 540, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 40, 36
_ROW, _LABELS = 22, 170
_WIDEST_TIMELINE = 30_000

Scale = Callable[[float], float]


def over_time(runs: Sequence[Run], stream: str, timeout: float | None) -> str:
    """A dot for each result, and a mark along the top for each miss."""
    duration = runs[0].duration
    ticks = [(tick, f"{tick:g}") for tick in _ticks(duration)]
    x, y, parts = _frame(runs, stream, timeout, duration, ticks, "arrival, s")
    for number, run in enumerate(runs):
        outcomes = run.outcomes[stream]
        # Points that would cover each other are drawn once, so that a long test makes no larger a page.
        dots = {(round(x(each.arrival) / 2) * 2, round(y(each.latency * 1000))) for each in _results(outcomes)}
        marks = {round(x(each.arrival)) for each in outcomes if each.miss}
        parts.append(_path(f"dots run{number}", "".join(f"M{left} {top}h0" for left, top in sorted(dots))))
        parts.append(_path(f"run{number}", "".join(f"M{left} {16 + 10 * number}v8" for left in sorted(marks))))
    if any(each.miss for run in runs for each in run.outcomes[stream]):
        parts.append(_text(_LEFT - 6, 28, "missed", "end"))
    return _svg(_WIDTH, _HEIGHT, f"latency of {stream} over time", parts)


def by_percentile(runs: Sequence[Run], stream: str, timeout: float | None) -> str:
    """Each line ends where the misses begin."""
    ticks = [(0.0, "0"), (math.log10(2), "50"), (1.0, "90"), (2.0, "99"), (3.0, "99.9")]
    x, y, parts = _frame(runs, stream, timeout, 3, ticks, "percentile of all requests sent")
    for number, run in enumerate(runs):
        ordered, sent = sorted(each.latency for each in _results(run.outcomes[stream])), len(run.outcomes[stream])
        ranks = [(nines, int((1 - 10**-nines) * sent)) for nines in np.linspace(0, 3, 240).tolist()]
        points = [f"{x(nines):.1f} {y(ordered[rank] * 1000):.1f}" for nines, rank in ranks if rank < len(ordered)]
        parts.append(_path(f"line run{number}", "M" + "L".join(points) + "h0" if points else ""))
    return _svg(_WIDTH, _HEIGHT, f"latency of {stream} by percentile", parts)


def timeline(run: Run, colours: Mapping[str, int]) -> tuple[str, str]:
    """The names of the rows, and the rows themselves, which scroll. `colours` is by stream."""
    rows = sorted({(span.device, span.worker) for span in run.spans})
    length = min(run.duration, max(span.end for span in run.spans) - run.start)
    width, height = _timeline_width(run.spans, length), _ROW * len(rows) + 24
    scale = width / length
    names = [_text(_LABELS - 8, _ROW * index + 15, " ".join(row), "end") for index, row in enumerate(rows)]
    parts = []
    for tick in _ticks(length, width // 110):
        parts.append(_path("grid", f"M{tick * scale:.0f} 0V{height - 20}"))
        parts.append(_text(tick * scale + 2, height - 6, f"{tick:g} s", "start"))
    for span in run.spans:
        left, top = (span.start - run.start) * scale, _ROW * rows.index((span.device, span.worker)) + 3
        parts.append(_bar(span, colours, left=left, top=top, width=max(1.0, (span.end - span.start) * scale - 0.5)))
    return _svg(_LABELS, height, "workers", names), _svg(width, height, f"jobs of {run.name}", parts)


def _timeline_width(spans: Sequence[Span], seconds: float) -> int:
    """In pixels: six for a typical job, but at least 900 for each of the first ten seconds."""
    typical = max(float(np.median([span.end - span.start for span in spans])), 1e-4)
    least = 900 * np.clip(seconds, 1, 10)
    return int(np.clip(6 * seconds / typical, least, _WIDEST_TIMELINE))


def _bar(span: Span, colours: Mapping[str, int], *, left: float, top: float, width: float) -> str:
    """A job that served several streams has a stripe for each."""
    kinds = ["paused"] if span.is_pause else [f"c{colours[stream]}" for stream in span.streams]
    height = (_ROW - 6) / len(kinds)
    stripes = "".join(
        f'<rect class="{kind}" x="{left:.1f}" y="{top + place * height:g}" width="{width:.1f}" height="{height:g}"/>'
        for place, kind in enumerate(kinds)
    )
    what = ", ".join(span.streams) + (" (paused)" if span.is_pause else "")
    return f"<g><title>{as_text(what)}: {(span.end - span.start) * 1000:.2f} ms</title>{stripes}</g>"


def as_text(text: str) -> str:
    """Names come from files. None may be taken for markup, or turn the direction of what follows it."""
    return html.escape(printable(text))


def _results(outcomes: list[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if each.has_result]


def _frame(
    runs: Sequence[Run], stream: str, timeout: float | None, extent: float, ticks: list[tuple[float, str]], label: str
) -> tuple[Scale, Scale, list[str]]:
    slowest = max((each.latency for run in runs for each in _results(run.outcomes[stream])), default=0.001)
    shown = timeout if timeout and timeout < 10 * slowest else 0
    top = 1050 * max(slowest, shown)

    def x(value: float) -> float:
        return _LEFT + value / extent * (_WIDTH - _LEFT - _RIGHT)

    def y(value: float) -> float:
        return _HEIGHT - _BOTTOM - value / top * (_HEIGHT - _TOP - _BOTTOM)

    parts = [_text(_LEFT, 11, "latency, ms", "start"), _text(x(extent / 2), _HEIGHT - 4, label, "middle")]
    for tick in _ticks(top):
        parts += (
            _path("grid", f"M{_LEFT} {y(tick):.0f}H{x(extent):.0f}"),
            _text(_LEFT - 6, y(tick) + 4, f"{tick:g}", "end"),
        )
    parts += [_text(x(tick), y(0) + 16, name, "middle") for tick, name in ticks]
    if shown:
        parts.append(_path("limit", f"M{_LEFT} {y(shown * 1000):.0f}H{x(extent):.0f}"))
        parts.append(_text(x(extent), y(shown * 1000) - 3, "timeout", "end"))
    return x, y, parts


def _ticks(extent: float, most: int = 6) -> list[float]:
    power = 10 ** math.floor(math.log10(extent / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if extent / (power * factor) <= most * 1.001)
    return [step * index for index in range(int(extent / step * 1.001) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{as_text(text)}</text>'


def _path(kind: str, data: str) -> str:
    return f'<path class="{kind}" d="{data}"/>'


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {size} role="img" aria-label="{as_text(label)}">{"".join(parts)}</svg>'
