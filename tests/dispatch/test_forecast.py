"""What is reserved for a step's outputs, and offered to its engine."""

import numpy as np

from nnsched._dispatch.forecast import Forecast, Need
from nnsched._graph import ValueInfo


def test_a_declared_shape_that_has_proved_too_large_is_not_offered_in_a_smaller_slot():
    forecast = Forecast((ValueInfo("y", np.dtype("float32"), (100_000,)),))
    assert forecast.default.needs == [Need(0, 400_000, (100_000,), True)]
    forecast.learn(((1,),), [(2000,)])
    assert forecast.default.needs == forecast.guesses[(1,),].needs == [Need(0, 8000, None, True)]
