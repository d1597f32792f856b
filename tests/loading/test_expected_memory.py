"""What a worker is expected to take, before it has run a job and after."""

from types import SimpleNamespace

import pytest

from nnsched._supervision.footprint import Footprint
from tests.loading.models import MB


def loaded(in_files, resident):
    footprint = Footprint(SimpleNamespace(is_cpu=True, card=None))
    footprint.expect(in_files // 2 * MB, in_files=in_files * MB)
    footprint.note_loaded(resident * MB, on_card=None)
    return footprint


@pytest.mark.parametrize(
    ("in_files", "resident", "in_the_end"),
    [(100, 8, 108), (100, 58, 58), (130, 48, 98), (100, 150, 150)],
    ids=["none packed", "all packed", "some packed", "all copied"],
)
def test_weights_that_no_job_has_read_yet_are_counted_once(in_files, resident, in_the_end):
    assert loaded(in_files, resident).of(1) == {None: in_the_end * MB}


def test_a_reload_is_expected_to_take_what_was_measured():
    footprint = loaded(100, 8)
    footprint.note_workers([70 * MB], has_worked=True)
    footprint.note_unloaded()
    assert footprint.of(1) == {None: 70 * MB}
