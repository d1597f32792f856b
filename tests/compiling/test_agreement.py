import numpy as np
import pytest

from nnsched._compiling.agreement import disagreement
from nnsched._compiling.evidence import wrong_among
from nnsched._planning.plan import Plan
from nnsched._planning.race import Entrant, Flaw


@pytest.mark.parametrize(
    ("given", "wanted", "exact", "reduced"),
    [
        ([1.0005, np.nan, np.inf], [1, np.nan, np.inf], True, True),
        ([10, 0.4], [10, 0], False, True),
        ([10, 0.6], [10, 0], False, False),
        ([np.nan], [1.0], False, False),
        ([[1.0]], [1.0], False, False),
        ([0] * 99 + [1], [0] * 100, False, True),
    ],
)
def test_the_bounds(given, wanted, exact, reduced):
    pair = [{"y": np.array(each, np.array(given).dtype)} for each in (given, wanted)]
    assert [disagreement(*pair, reduced=flag) is None for flag in (False, True)] == [exact, reduced]


def test_only_the_wrong_one_of_two_plans_with_the_same_name_is_warned_of():
    right, wrong = (Entrant(Plan(name="gpu for large parts"), is_default=False) for _ in range(2))
    wrong.flaw, wrong.complaint = Flaw.WRONG, "disagrees"

    def cautions(chosen):
        return [each.caution("m") for each in wrong_among([right, wrong], chosen=chosen)]

    assert cautions(right) == ["for m, the plan 'gpu for large parts' disagrees, and was dropped"]
    assert cautions(wrong) == ["for m, the plan 'gpu for large parts' disagrees, but there is no other"]
