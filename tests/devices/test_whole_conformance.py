"""The kit for whole formats passes a good driver, and fails each kind of bad one."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import nnsched
from nnsched import Device
from nnsched.conformance import Case, WholeModelTests
from tests.tally_driver import CONTENT, Brittle, Greedy, Tally

ONE = np.float32([1])


@pytest.fixture(scope="module", autouse=True)
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tally"))
        Path("model.tally").write_bytes(CONTENT)
        Path("model.start").write_bytes(b"100\n")
        yield


CASE = Case("one", "model.tally", {"x": ONE}, {"sum": 100 + ONE})


class TestAModelWithStateAndACompanion(WholeModelTests):
    device = Device(Tally)
    cases = (CASE,)
    rejected_inputs = ({"x": -ONE},)
    slow_inputs = ({"x": np.inf * ONE},)


def kit_for(device):
    return type("Kit", (TestAModelWithStateAndACompanion,), {"device": device})()


def test_careless_recognising_fails():
    with pytest.raises(AssertionError, match="claims an empty file"):
        kit_for(Device(Greedy)).test_other_files_are_not()
    with pytest.raises(UnicodeDecodeError, match="the file: 4101 bytes"):
        kit_for(Device(Brittle)).test_recognising_survives_damage(CASE)


@pytest.mark.parametrize(
    ("flaw", "test", "message"),
    [
        ("hides state", "test_results_are_right_and_stay_so", "set `keeps_state`"),
        ("shares state", "test_each_load_starts_afresh", "another model of the same file"),
        ("spoilt by errors", "test_a_good_request_after_a_rejected_one", "Not equal"),
        ("wrong type", "test_it_reports_its_inputs_and_outputs", "reports float64 for input 'x'"),
        ("takes a cut companion", "test_a_truncated_file_is_refused", "took a .start file that was cut short"),
        ("crashes", "test_a_truncated_file_is_refused", "died"),
    ],
)
def test_a_flaw_fails(flaw, test, message, tmp_path):
    device = Device(Tally, flaw=flaw)
    test = getattr(kit_for(device), test)
    with nnsched.BlockingRuntime([device], cache_dir=None) as runtime:
        fixtures = {"driven": runtime, "model": runtime.compile(CASE.model), "case": CASE, "tmp_path": tmp_path}
        with pytest.raises((AssertionError, nnsched.DeviceLostError), match=message):
            test(*(fixtures[name] for name in inspect.signature(test).parameters))
