"""Arrival times from a CSV file."""

import csv
import datetime
import io
import re
from pathlib import Path

from nnsched._errors import InvalidRequestError
from nnsched._loadtest.scenario import Replay, read_text

_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "days": 86400.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_LOOKS_LIKE_DATA = re.compile(r"[+-]?[\d.,][\d.,:/TZ +-]*[a-zA-Z]{0,2}[+-]?\d*|nan|[+-]?inf", re.IGNORECASE)
_TIME_HEADING = re.compile(r"(?<![a-z])(t|time|timestamp|arrival|offset|second)s?(?![a-z])", re.IGNORECASE)
_COUNT_HEADING = re.compile(r"(\w+[ _])?id|index|row|no\.?|number|#", re.IGNORECASE)
_OTHER_UNIT = re.compile(
    r"(?<![a-z])([muµn]s(ec)?|(milli|micro|nano)[a-z]*|min(ute)?s?|hours?|days?)(?![a-z])", re.IGNORECASE
)
# Seconds since 1970 lie between these. No test is as long as the first.
_EPOCH = 1e8, 1e10
# A spreadsheet keeps a date as the days since 1900. Those from 1970 to 2100 lie between these.
_SERIAL_DATES = 25569, 73051
_EXPECTED = "expected seconds such as 0.25, a Unix time, or an ISO 8601 date and time such as 2026-12-31 10:00:01"

_Row = tuple[int, list[str]]  # the line's number, and its cells


def read_times(path: Path, replay: Replay) -> list[float]:
    """Seconds from the start of the test, in order. Dates, days and Unix times count from the earliest."""
    # Comments and Excel's `sep=;` are blanked, not removed, so that the lines keep their numbers.
    text = re.sub(r"(?m)^[ \t]*(#( .*)?|sep=.)$", "", read_text(path))
    last_line = text.strip().rpartition("\n")[2]  # the first may be a title
    delimiter = next((each for each in "\t;" if each in last_line), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InvalidRequestError(f"{path}, line {reader.line_num}: {error}") from None
    headings, rows = _take_headings(path, [(line, cells) for line, cells in rows if any(cells)])
    column = _choose_column(path, replay.column, headings, rows)
    if replay.unit is None and column < len(headings) and _OTHER_UNIT.search(headings[column]):
        raise InvalidRequestError(f"{path}: the column {headings[column]!r} may not be in seconds; give its `unit`")

    times: list[float] = []
    for line, cells in rows:
        cell = cells[column] if column < len(cells) else ""
        # Where commas do not part the columns, spreadsheets use them as the decimal mark.
        seconds = _seconds(cell.replace(",", ".") if delimiter == ";" else cell, _UNITS[replay.unit or "s"])
        is_like_the_first = not times or seconds is None or (seconds < _EPOCH[0]) == (times[0] < _EPOCH[0])
        if seconds is None or not 0 <= seconds < _EPOCH[1] or not is_like_the_first:
            raise InvalidRequestError(
                f"{path}, line {line}: {cell!r} is not a time, or not of the same kind as the first; {_EXPECTED}. "
                "For milliseconds, give the `unit`"
            )
        times.append(seconds)
    times.sort()
    if replay.unit is None and _SERIAL_DATES[0] <= times[0] <= _SERIAL_DATES[1]:
        raise InvalidRequestError(
            f"{path}: its earliest time is {times[0]:g}, which may be a spreadsheet's date. If it is, give "
            'unit = "days"; if the first request is really to come so late, give unit = "s"'
        )
    return [moment - times[0] for moment in times] if times[0] >= _EPOCH[0] or replay.unit == "days" else times


def _take_headings(path: Path, rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    start = next((index for index, row in enumerate(rows) if any(map(_LOOKS_LIKE_DATA.fullmatch, row[1]))), None)
    if start is None:
        last = f", not even in line {rows[-1][0]}, {rows[-1][1][0]!r}" if rows else ""
        raise InvalidRequestError(f"{path} has no times{last}; {_EXPECTED}")
    # A title is told from the headings by being narrower, or by a blank line. Else a bad first time would pass for one.
    widths = [sum(map(bool, cells)) for _, cells in rows[:start]]
    after_titles = [n for n in range(1, start) if rows[n - 1][0] + 1 < rows[n][0] or widths[n - 1] < widths[n]]
    first = max(after_titles, default=0)
    if rows[-1][1][0].casefold() in ("total", "sum"):
        raise InvalidRequestError(f"{path}, line {rows[-1][0]}: this is a total, not an arrival; remove it")
    return (rows[first][1], rows[first + 1 :]) if start else ([], rows)


def _choose_column(path: Path, wanted: str | int | None, headings: list[str], rows: list[_Row]) -> int:
    used = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
    for line, cells in rows:
        if headings and any(cells[len(headings) :]):
            raise InvalidRequestError(f"{path}, line {line}: more cells than headings; write decimals with a point")
    if isinstance(wanted, int):
        return wanted - 1
    if wanted is not None:
        found = [index for index, heading in enumerate(headings) if heading.casefold() == wanted.strip().casefold()]
        if len(found) != 1:
            raise InvalidRequestError(f"{path} has no single column {wanted!r}; its headings are {headings}")
        return found[0]
    found = [index for index, each in enumerate(headings) if _TIME_HEADING.search(each)]
    if len(used) == 1 and len(found) != 1:  # then the heading may be in any language
        found = list(used)
        if any(map(_COUNT_HEADING.fullmatch, headings[found[0] : found[0] + 1])):
            raise InvalidRequestError(f"{path} has no times, only the column {headings[found[0]]!r}")
    if len(found) != 1:
        raise InvalidRequestError(
            f"{path} has {len(used)} columns; say which has the times, as `column`, by its heading or its number. "
            "If the commas are decimal marks, write points instead"
        )
    return found[0]


def _seconds(cell: str, unit: float) -> float | None:
    if _NUMBER.fullmatch(cell):
        return float(cell) * unit
    try:
        moment = datetime.datetime.fromisoformat(cell.replace("/", "-"))  # with the year first, it is unambiguous
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
