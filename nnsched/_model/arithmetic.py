"""Where engines may part ways in a model, and how far its outputs may then differ. The same for every format."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

from nnsched._options import Hazard

# Sizes times a constant up to this stay far inside the range in which any engine's integers are exact.
LARGEST_PLAIN_FACTOR = 1 << 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Primitive:
    """One operation as an engine sees it. The node at `position` has several if it calls a function or has bodies."""

    position: int
    inputs: Sequence[Hashable]  # those whose elements it reads, rather than only their shapes
    outputs: Sequence[Hashable]
    integers: Sequence[Hashable] = ()  # those of both that an engine could get wrong for being integers
    rearranges: bool = False  # its results are elements of its first input
    is_random: bool = False
    orders: bool = False  # it sorts, or picks by rank
    jumps: bool = False  # the least change in a float can change its result by much: a comparison, a rounding
    is_quantised: bool = False
    dequantises: bool = False
    may_overrun: bool = False  # its indices may be out of range for some sizes of the inputs
    has_large_factor: bool = False  # it does arithmetic with an integer constant past `LARGEST_PLAIN_FACTOR`
    unit: float = 0.0  # if its first result is quantised, or has just been dequantised: the size of one step


def find_hazards(primitives: Sequence[Primitive], inputs: Sequence[Hashable]) -> dict[int, frozenset[Hazard]]:
    """By position. `primitives` has producers first.

    *Data* is what hangs on the elements of the inputs. Arithmetic on sizes and constants alone is no hazard, or no
    model with a free axis could leave its home engine.
    """
    data, dequantised = set(inputs), set[Hashable]()
    found: list[set[Hazard]] = []
    for each in primitives:
        hazards: set[Hazard] = set()
        found.append(hazards)
        if each.orders:
            hazards.add(Hazard.TIES)
        # An engine fuses a dequantise with its reader, and then computes in integers.
        if each.is_quantised or not dequantised.isdisjoint(each.inputs):
            hazards.add(Hazard.QUANTISED)
        if each.dequantises or (each.rearranges and not dequantised.isdisjoint(each.inputs)):
            dequantised.update(each.outputs)
        if each.is_random or each.has_large_factor or not data.isdisjoint(each.inputs):
            data.update(each.outputs)
        # Even to tell an input's shape, an engine has to take its elements.
        if not data.isdisjoint(each.integers) or each.may_overrun:
            hazards.add(Hazard.INTEGERS)

    sensitive: set[Hashable] = set()
    for each, hazards in zip(reversed(primitives), reversed(found), strict=True):
        is_sensitive = each.orders or each.jumps or not sensitive.isdisjoint(each.outputs)
        if is_sensitive and not data.isdisjoint(each.inputs):
            hazards.add(Hazard.ROUNDING)
            sensitive.update(each.inputs)

    by_position: dict[int, frozenset[Hazard]] = {}
    for each, hazards in zip(primitives, found, strict=True):
        by_position[each.position] = by_position.get(each.position, frozenset()) | hazards
    return by_position


def find_tolerances(primitives: Sequence[Primitive], outputs: Mapping[str, Hashable]) -> dict[str, float]:
    """By name, the outputs that may be further off than usual: one step if quantised, and any amount if random."""
    tolerances: dict[Hashable, float] = {}
    for each in primitives:
        inherited = [tolerances.get(name, 0.0) for name in each.inputs]
        tolerance = each.unit or (inherited[0] if each.rearranges and inherited else 0.0)
        if each.is_random or math.inf in inherited:
            tolerances.update(dict.fromkeys(each.outputs, math.inf))
        elif tolerance:
            tolerances.update(dict.fromkeys(each.outputs[:1], tolerance))
    return {name: tolerances[value] for name, value in outputs.items() if value in tolerances}
