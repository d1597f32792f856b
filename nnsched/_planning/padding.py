"""How requests of different lengths are brought to one length, and how their results are cut back."""

from collections.abc import Mapping

import msgspec

Filler = bool | int | float
Place = tuple[str, int]  # an axis of the input or output that has this name


class PaddedAxis(msgspec.Struct, frozen=True):
    """One length, and all the places where it appears."""

    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...] = ()


class Padding(msgspec.Struct, frozen=True):
    """`fillers` has the value that each input is padded with."""

    fillers: dict[str, Filler]
    axes: tuple[PaddedAxis, ...]

    def in_values(self, output_values: Mapping[str, str]) -> "Padding":
        """With outputs under the names that a step gives them."""
        axes = [
            PaddedAxis(axis.inputs, tuple((output_values[name], position) for name, position in axis.outputs))
            for axis in self.axes
        ]
        return Padding(self.fillers, tuple(axes))
