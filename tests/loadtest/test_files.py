"""Scenario and CSV files, as people save and mistype them."""

from pathlib import Path

import pytest

from nnsched import InvalidRequestError
from nnsched._loadtest.arrivals import schedule
from nnsched._loadtest.replay import read_times
from nnsched._loadtest.scenario import Periodic, Replay, Stream, model_of, read_scenario

STREAM = '[[streams]]\nname = "s"\nmodel = "m.onnx"\n'
PERIODIC = 'arrivals = { kind = "periodic", rate = 4 }\n'


@pytest.fixture
def write(tmp_path):
    def write(text, name="file", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "scripts/scenarios").glob("*.toml")), ids=str)
def test_our_scenarios_open(path):
    assert any(schedule(read_scenario(path), path)[1].values())


def test_a_scenario_from_windows(write):
    clean = read_scenario(write(STREAM + PERIODIC + 'priority = "high"'))
    saved = "\ufeff" + (STREAM + "\n" + PERIODIC.replace("per", "Per") + 'priority = "HIGH"').replace("\n", "\r\n")
    assert read_scenario(write(saved)) == clean
    with pytest.raises(InvalidRequestError, match="save it as UTF-8"):
        read_scenario(write(STREAM, encoding="utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STREAM + PERIODIC + "timout = 1", r"unknown key `timout` - at `streams\[0\]`; did you mean `timeout`"),
        (STREAM + PERIODIC.replace("rate", "rat"), "`rat` .* did you mean `rate`"),
        (STREAM + PERIODIC.replace("periodic", "steady"), "'steady' .* expected one of periodic, poisson"),
        (STREAM + PERIODIC + 'priority = "urgent"', "priority`; expected one of low, medium, high"),
        (STREAM + PERIODIC + 'timeout = "33ms"', r"streams\[0\].timeout"),
        (STREAM + PERIODIC + "timeout = nan", "timeout"),
        (STREAM + PERIODIC + "shapes = { x = [1, [8, 128]] }", "a range as { min = 8, max = 128 }"),
        (STREAM + PERIODIC + 'shapes = { x = [1, "8-128"] }', "a range as { min = 8, max = 128 }"),
        (STREAM + PERIODIC + "shapes = { x = [{ min = 9, max = 8 }] }", "'x' a `min` of 9, above its `max` of 8"),
        (STREAM + PERIODIC + "shapes = { x = [{ min = 9 }] }", "missing key `max`"),
        (STREAM + PERIODIC + "pad = { ids.0 = 0 }", "a name that has a dot in quotes"),
        (STREAM + PERIODIC + "pad = 0", "give each input its value"),
        (STREAM + PERIODIC + 'model_memory = "2G"', "`model_memory` .* it belongs at the top"),
        ("keep_loaded = true\n" + STREAM + PERIODIC, "`keep_loaded`; it belongs to a stream"),
        ("model_memory = 1.5\n" + STREAM + PERIODIC, 'a size such as "1.5G"'),
        ('model_memory = "1,5G"\n' + STREAM + PERIODIC, "file: model_memory is '1,5G'"),
        (STREAM + 'arrivals = { kind = "replay", file = "f", unit = "d" }', "expected one of s, ms, us, days"),
        (STREAM, "missing key `arrivals`"),
        ((STREAM + PERIODIC) * 2, "the name 's'"),
        ("version = 2\n" + STREAM + PERIODIC, "version"),
        ("duration = = 1", "not valid TOML.* line 1"),
        ("duration = 80000\n" + STREAM + PERIODIC.replace("4", "1000"), "the limit is 5,000,000"),
    ],
)
def test_a_mistake_is_named(write, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        schedule(read_scenario(path := write(text)), path)


@pytest.mark.parametrize(
    ("arrivals", "expected"),
    [
        ('kind = "periodic", rate = 4', [0, 0.25, 0.5, 0.75]),
        ('kind = "periodic", rate = 2, offset = 0.25', [0.25, 0.75]),
        ('kind = "bursts", size = 2, every = 0.75', [0, 0, 0.75, 0.75]),
    ],
)
def test_arrivals(write, arrivals, expected):
    path = write(f"duration = 1\n{STREAM}arrivals = {{ {arrivals} }}")
    assert schedule(read_scenario(path), path) == (1, {"s": expected})


def test_poisson_arrivals_follow_the_rate_and_the_seed(write):
    def times(seed):
        path = write(f'seed = {seed}\n{STREAM}arrivals = {{ kind = "poisson", rate = 1000 }}')
        return schedule(read_scenario(path), path)[1]["s"]

    assert times(1) == times(1) != times(2)
    assert len(times(1)) == pytest.approx(10_000, rel=0.05)


def test_a_replay_sets_the_duration_or_warns_of_what_it_loses(write):
    write("1\n30\n", "times.csv")
    text = STREAM + 'arrivals = { kind = "replay", file = "times.csv" }'
    path = write(text)
    assert schedule(read_scenario(path), path) == (30, {"s": [1, 30]})
    with pytest.warns(UserWarning, match="1 arrivals come after"):
        assert schedule(read_scenario(write("duration = 5\n" + text)), path) == (5, {"s": [1]})
    with pytest.raises(InvalidRequestError, match="would send nothing, as the first time in times.csv is 1 s"):
        schedule(read_scenario(write("duration = 0.5\n" + text)), path)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("0\n0.5\n1.25", {}),
        ("0.0E+00\n5.0E-01\n1.25E+00", {}),
        ("Monday,\nid,time\n1,0\n2,0.5\n3,1.25", {}),
        ("\ufefftime\r\n0\r\n\r\n0.5\r\n1.25\r\n\r\n", {}),
        ('Arrivals on Monday\n\n"seconds"\n# warm\n "1.25"\n0 \n5e-1\n', {}),
        ("time,\n0,\n,\n.5,\n1.25,\n", {}),
        ("id,Arrival time (s)\n7,0\n8,0.5\n9,1.25\n", {}),
        ("sep=;\nid;Zeit\n7;0\n8;0,5\n9;1,25\n", {"column": "zeit"}),
        ("a\t0\nb\t0.5\nc\t1.25\n", {"column": 2}),
        ("time_ms\n0\n500\n1250\n", {"unit": "ms"}),
        (f"date\n45658.5\n{45658.5 + 0.5 / 86400}\n{45658.5 + 1.25 / 86400}\n", {"unit": "days"}),
        ("2026/01/02 10:00:00\n2026/01/02 10:00:00.5\n2026/01/02 10:00:01.25\n", {}),
        ("1700000000\n1700000000.5\n1700000001.25\n", {}),
        ("2026-01-02T10:00:00Z\n2026-01-02 11:00:00.5+01:00\n2026-01-02T10:00:01.250Z\n", {}),
    ],
)
def test_times_as_people_save_them(write, text, options):
    assert read_times(write(text), Replay("", **options)) == pytest.approx([0, 0.5, 1.25], abs=2e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no times"),
        ("time\n", "has no times"),
        ("0,5\n1,25\n", "2 columns.* decimal marks"),
        ("time\n0\n0,5\n", "line 3: more cells than headings"),
        ("start time,end time\n0,1\n", "say which has the times"),
        ("time (ms)\n500\n", "may not be in seconds"),
        ("1700000000000\n", "For milliseconds, give the `unit`"),
        ("0.1x\n0.2\n", "line 1: '0.1x' is not a time"),
        ("0\n\n-1\n", "line 3: '-1'"),
        ("time\nn/a\n1\n", "line 2: 'n/a'"),
        ("time\n#DIV/0!\n1\n", "line 2: '#DIV"),
        ("id,time\n1,2\nTotal,2\n", "line 3: this is a total"),
        ("time\n45658.5\n45658.6\n", 'may be a spreadsheet.s date. If it is, give unit = "days"'),
        ("time\n12/31/2026 10:00:01 AM\n", "line 2: '12/31/2026 10:00:01 AM' is not a time.* ISO 8601"),
        ("01/02/2026 10:00\n2026-02-01 10:01\n", "line 1: '01/02/2026 10:00'"),
        ("id,time\n1,\n2,\n", "line 2: '' is not a time"),
        ("id\n1\n2\n", "only the column 'id'"),
        ("time\n1 Feb 2026 10:00\n", "line 2, '1 Feb 2026 10:00'; expected .* ISO 8601"),
        ("nan\n1\n", "line 1: 'nan'"),
        ("0\n1700000000\n", "line 2"),
    ],
)
def test_unclear_times_are_refused(write, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_times(write(text), Replay(""))


@pytest.mark.parametrize(("model", "wanted"), [("mine.py:check", "mine:check"), ("mine.py", "mine:NAME")])
def test_a_function_that_is_named_by_its_file_is_told_how(tmp_path, model, wanted):
    with pytest.raises(InvalidRequestError, match=f'as in "{wanted}"'):
        model_of(Stream("s", model, Periodic(1)), tmp_path / "test.toml")
