"""The demo as SVG: a panel for each contender, with a bar for each request that has a deadline."""

from collections.abc import Iterator, Sequence
from html import escape

from demonstration.load import Load
from demonstration.scoreboard import TOLERATED, WITH_DEADLINES, miss_rate, passages_a_second
from nnsched._loadtest.traffic import Run

_WIDTH, _MARGIN, _LEFT, _PLOT = 860, 16, 84, 640
_LINE, _ROW, _BAR = 17, 22, 18
_PANEL = _ROW * (len(WITH_DEADLINES) + 2) + 8
_IN_TIME, _MISSED, _INDEXED, _FAINT = "#5b9bd5", "#d1242f", "#9aa4af", "#57606a"


def draw(load: Load, runs: Sequence[Run]) -> str:
    title = f"Four streams on {load.cores} cores, for {runs[0].duration:.0f} s. nnsched is told only their deadlines."
    key = "Each bar is a request, in order of arrival. Its height is the part of its time that it took. Red: it missed."
    parts = [_text(_MARGIN, 26, title, 'font-size="16" font-weight="bold"'), _text(_MARGIN, 46, key)]
    top = 58
    most_indexed = max(passages_a_second(run, load) for run in runs)
    timeouts = {stream.name: stream.timeout for stream in load.scenario().streams}
    for run in runs:
        parts.append(_text(_MARGIN, top + 18, run.name, 'font-size="14" font-weight="bold"'))
        for row, stream in enumerate(WITH_DEADLINES, 2):
            parts += _requests(run, stream, timeout=timeouts[stream], bottom=top + _ROW * row)
        parts += _indexer(passages_a_second(run, load), most=most_indexed, bottom=top + _PANEL - 8)
        top += _PANEL
    for stream, description in load.descriptions().items():
        top += _LINE
        parts += [_text(x, top, text, f'fill="{_FAINT}"') for x, text in ((_MARGIN, stream), (_LEFT, description))]
    size = f'width="{_WIDTH}" height="{top + _MARGIN}" viewBox="0 0 {_WIDTH} {top + _MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _requests(run: Run, stream: str, *, timeout: float, bottom: int) -> Iterator[str]:
    outcomes = sorted(run.outcomes[stream])
    step = _PLOT / len(outcomes)
    bars = {_IN_TIME: "", _MISSED: ""}
    for place, each in enumerate(outcomes):
        height = _BAR if each.miss else max(1, _BAR * each.latency / timeout)
        bars[_MISSED if each.miss else _IN_TIME] += f"M{_LEFT + (place + 0.5) * step:.1f} {bottom}v-{height:.1f}"
    yield _text(_MARGIN, bottom - 5, stream)
    yield f'<rect x="{_LEFT}" y="{bottom - _BAR}" width="{_PLOT}" height="{_BAR}" fill="#f0f3f6"/>'
    for colour, path in bars.items():
        if path:
            yield f'<path d="{path}" stroke="{colour}" stroke-width="{step * 0.85:.2f}"/>'
    rate = miss_rate(run, stream)
    style = f'fill="{_MISSED}" font-weight="bold"' if rate > TOLERATED else ""
    yield _text(_LEFT + _PLOT + 10, bottom - 5, f"{rate:.1%} missed", style)


def _indexer(rate: float, *, most: float, bottom: int) -> Iterator[str]:
    length = _PLOT * rate / most if most else 0
    yield _text(_MARGIN, bottom - 5, "indexer")
    yield f'<rect x="{_LEFT}" y="{bottom - 13}" width="{length:.0f}" height="8" fill="{_INDEXED}"/>'
    yield _text(_LEFT + _PLOT + 10, bottom - 5, f"{rate:.0f} passages/s")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
