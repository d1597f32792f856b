"""Sizes as people type them."""

import re

from nnsched._errors import InvalidRequestError

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def bytes_in(subject: str, text: str) -> int:
    """Units are powers of 1024, whether they are spelt M, MB or MiB."""
    found = re.fullmatch(r"\s*(?P<number>\d{1,20}(?:\.\d+)?) ?(?P<unit>[KMGT]?)(?:I?B)?\s*", text.upper())
    size = int(float(found["number"]) * _UNITS[found["unit"]]) if found else 0
    if not 0 < size < 1 << 63:
        raise InvalidRequestError(f"{subject} is {text!r}; expected bytes, or a size such as 512M or 1.5G")
    return size
