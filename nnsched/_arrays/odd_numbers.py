"""Finds NaN and infinity. Engines treat them differently, and some turn them into plausible numbers."""

import numpy as np


def has_odd_numbers(value: object, *, may_mask: bool = False) -> bool:
    """In a tensor, a sequence or a map. With `may_mask`, minus infinity is allowed, as attention masks hold it."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(has_odd_numbers(part, may_mask=may_mask) for part in parts)
    if not isinstance(value, np.ndarray | np.generic | float) or "float" not in np.asarray(value).dtype.name:
        return False
    return not (np.less(value, np.inf) if may_mask else np.isfinite(value)).all()
