"""Sizes as people type them."""

import re

from nnsched._errors import InvalidRequestError


def bytes_in(subject: str, text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?\s*", text.upper())
    size = int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else 0
    if not 0 < size < 1 << 63:
        raise InvalidRequestError(f"{subject} is {text!r}; expected bytes, or a size such as 512M or 1.5G")
    return size
