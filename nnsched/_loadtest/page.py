"""The report as one HTML page, which loads nothing and runs nothing."""

from nnsched._loadtest import plots, summary
from nnsched._loadtest.plots import as_text
from nnsched._loadtest.scenario import Scenario
from nnsched._loadtest.traffic import Run

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fa3", "#7f6a3c"]
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1, h2, h3, p, td { overflow-wrap: break-word }
h3 { margin-bottom: 0 }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .3em .8em; border-bottom: 1px solid #dde; text-align: right }
tr > :nth-child(-n+2), tr > :nth-child(10) { text-align: left }
.failed { color: #b00020; font-weight: 600 }
.plots svg { max-width: 100%; height: auto }
.timeline { display: flex } .timeline > svg { flex: none } .scroll { overflow-x: auto }
.key span { margin-right: 1.2em } .key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
text { font-size: 12px; fill: #555 }
path { fill: none } .grid { stroke: #e4e4ec } .limit { stroke: #555; stroke-dasharray: 4 3 }
.dots { stroke-width: 3.5; stroke-linecap: round; opacity: .7 } .line { stroke-width: 2; stroke-linecap: round }
.paused { fill: #d8dae0; background: #d8dae0 }
""" + "".join(
    f".c{number} {{ fill: {colour}; background: {colour} }} .run{number} {{ stroke: {colour} }}\n"
    for number, colour in enumerate(_COLOURS)
)


def render(figures: summary.Summary, scenario: Scenario, runs: list[Run]) -> str:
    title = as_text(f"Load test: {figures.scenario}")
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style><h1>{title}</h1>',
        f"<p>{figures.duration:g} s. Latency counts from the intended arrival, for requests that got a result.</p>",
    ]
    for finding in summary.findings(figures):
        parts.append(f'<p class="{"passed" if finding.is_good else "failed"}">{as_text(finding.text)}</p>')
    parts += map(_table, summary.tables(figures))

    parts += "<h2>Latency</h2>", _key([(run.name, f"c{number}") for number, run in enumerate(runs)])
    for stream in scenario.streams:
        drawn = "".join(plot(runs, stream.name, stream.timeout) for plot in (plots.over_time, plots.by_percentile))
        parts.append(f'<h3>{as_text(stream.name)}</h3><div class="plots">{drawn}</div>')

    parts += _timelines(scenario, runs)
    return "\n".join(parts) + "\n</html>\n"


def _timelines(scenario: Scenario, runs: list[Run]) -> list[str]:
    traced = [run for run in runs if run.spans]
    if not traced:  # another server does not tell of its jobs
        return []
    colours = {stream.name: number % len(_COLOURS) for number, stream in enumerate(scenario.streams)}
    key = [(name, f"c{colour}") for name, colour in colours.items()]
    parts = [
        "<h2>Timeline</h2><p>The first jobs, by worker. Scroll sideways, and point at a job for its streams.</p>",
        _key([*key, ("a job that is paused", "paused")]),
    ]
    for run in traced:
        labels, rows = plots.timeline(run, colours)
        parts.append(
            f'<h3>{as_text(run.name)}</h3><div class="timeline">{labels}<div class="scroll">{rows}</div></div>'
        )
    return parts


def _table(rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{as_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", rows[0]), *(line("td", row) for row in rows[1:])]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _key(kinds: list[tuple[str, str]]) -> str:
    """Each entry is a name, and the class that gives its colour."""
    entries = "".join(f'<span><i class="{kind}"></i>{as_text(name)}</span>' for name, kind in kinds)
    return f'<p class="key">{entries}</p>'
