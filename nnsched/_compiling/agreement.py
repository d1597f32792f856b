"""Whether a plan's results are close enough to those of the format's home engine.

Each output is judged by itself, and the values between steps are not compared:

- Normally, floats must be within `RTOL` and `ATOL`, and other types must be equal.
- An output that is quantised, or has just been dequantised, may also be off by one step of its scale.
- With reduced precision, floats may also be off by 5% of the output's largest magnitude, and 5% of the elements of any
  other type may differ. Floats that are narrower than float32 always count as reduced precision.
- An output that depends on a random operation is not compared.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

RTOL, ATOL = 1e-3, 1e-4
# With reduced precision: of the largest magnitude in the output, or of the elements that are not floats.
REDUCED = 0.05


def disagreement(
    results: Mapping[str, Any],
    expected: Mapping[str, Any],
    *,
    reduced: bool,
    tolerances: Mapping[str, float] | None = None,
) -> str | None:
    """Each output is judged by itself. `tolerances` has, by name, how much further than usual some may be off."""
    for name, wanted in expected.items():
        tolerance = (tolerances or {}).get(name, 0.0)
        if tolerance == math.inf:  # it depends on a random operation
            continue
        how = _difference(results[name], wanted, reduced, tolerance)
        if how:
            return f"output {name!r} {how}"
    return None


def is_telling(wanted: Any, *, reduced: bool, tolerance: float = 0.0) -> bool:
    """Whether to agree with this output shows anything. It does not if a device that gave zeros would agree too."""
    if isinstance(wanted, dict | list):
        parts = wanted.values() if isinstance(wanted, dict) else wanted
        return any(is_telling(part, reduced=reduced) for part in parts)
    array = np.asarray(wanted)
    if array.dtype.kind in "OU":
        return any(array.flat)
    blank = np.zeros_like(array)
    return _difference(blank, np.where(np.isfinite(array), array, blank), reduced, tolerance) is not None


def _difference(given: Any, wanted: Any, reduced: bool, tolerance: float = 0.0) -> str | None:
    if isinstance(wanted, dict):
        same = isinstance(given, dict) and given.keys() == wanted.keys()
        return _difference([given[key] for key in wanted], list(wanted.values()), reduced) if same else "has other keys"
    if isinstance(wanted, list):
        if not isinstance(given, list) or len(given) != len(wanted):
            return "has another length"
        return next(filter(None, (_difference(*pair, reduced) for pair in zip(given, wanted, strict=True))), None)
    given, wanted = np.asarray(given), np.asarray(wanted)
    if given.shape != wanted.shape:
        return f"has shape {given.shape}, not {wanted.shape}"
    if "float" not in wanted.dtype.name and wanted.dtype.kind != "c":
        differs = (
            np.abs(given.astype(np.float64) - wanted.astype(np.float64)) > tolerance if tolerance else given != wanted
        )
        wrong = np.count_nonzero(differs)
        allowed = REDUCED * wanted.size if reduced else 0
        return f"differs in {wrong} of {wanted.size} elements" if wrong > allowed else None
    # A type narrower than float32 is reduced precision already.
    reduced |= wanted.dtype.itemsize < 4
    given, wanted = (each.astype(np.float32) if each.dtype.itemsize < 4 else each for each in (given, wanted))
    with np.errstate(all="ignore"):
        room = ATOL + tolerance
        if reduced:
            room += REDUCED * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        off = ~np.isclose(given, wanted, RTOL, room, equal_nan=True)
        return f"is off by up to {np.abs(given[off] - wanted[off]).max():.3g}" if off.any() else None
