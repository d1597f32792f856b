"""Triton's classification: the highest scores of an output, in place of the output."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched._arrays import datatypes


def classified(array: NDArray[Any], count: int, labels: list[str], *, has_rows: bool) -> NDArray[Any]:
    """Each is "score:index" or "score:index:label". Of equal scores, the first comes first."""
    has_rows = has_rows and array.ndim > 0
    scores = array.reshape(len(array), math.prod(array.shape[1:])) if has_rows else array.reshape(1, array.size)
    count = min(count, scores.shape[1])
    datatypes.count_of([len(scores), count], "BYTES", "the classification")
    # Integers are compared as they are: floats would merge large ones, and negating would overflow.
    spelling, opposite = ("{:d}", ~scores) if scores.dtype.kind in "biu" else ("{:f}", -scores.astype(np.float64))
    best = np.empty((len(scores), count), object)
    for row, indices in enumerate(np.argsort(opposite, axis=1, kind="stable")[:, :count]):
        for place, index in enumerate(indices):
            parts = spelling.format(scores[row, index].item()), str(index), *filter(None, labels[index : index + 1])
            best[row, place] = ":".join(parts)
    return best if has_rows else best[0]
