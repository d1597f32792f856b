"""The README's plot."""

import math
from collections.abc import Mapping

_LABELS, _DECADE, _ROW, _TOP = 200, 170, 26, 40


def bars(title: str, milliseconds: Mapping[str, float]) -> str:
    """SVG, on a logarithmic scale from 10 ms."""
    bottom = _TOP + _ROW * len(milliseconds)
    parts = [f'<rect width="100%" height="100%" fill="white"/><text x="12" y="22" font-weight="bold">{title}</text>']
    for decade, label in enumerate(("10 ms", "100 ms", "1 s", "10 s")):
        x = _LABELS + _DECADE * decade
        parts.append(f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle" fill="#666">{label}</text>')
    for row, (name, value) in enumerate(milliseconds.items()):
        y, width = _TOP + _ROW * row, max(1, round(_DECADE * math.log10(value / 10)))
        colour = "#1f6feb" if name == "nnsched" else "#aab"
        parts.append(f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="{_LABELS}" y="{y}" width="{width}" height="{_ROW - 7}" fill="{colour}"/>')
        parts.append(f'<text x="{_LABELS + width + 6}" y="{y + 14}">{value:,.0f} ms</text>')
    size = f'width="{_LABELS + 3 * _DECADE + 40}" height="{bottom + 26}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
