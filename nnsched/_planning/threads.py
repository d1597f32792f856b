"""How many threads each step gets."""

import math
from collections.abc import Collection, Mapping, Sequence

from nnsched._graph import ValueInfo
from nnsched._options import Preference
from nnsched._planning.steps import StepOutline

# A branch this many times smaller than another is not worth a share of its cores. It runs before or after.
_MINOR_BRANCH = 4
_TINY_ELEMENTS, _TINY_BYTES = 1 << 10, 1 << 15


def is_tiny(edges: Sequence[ValueInfo], size: int) -> bool:
    """Whether a step would never wake a second thread, by its inputs and outputs, and its bytes with its weights."""
    shapes = [info.fixed_shape if info.is_numeric else None for info in edges]
    elements = sum(math.inf if shape is None else math.prod(shape) for shape in shapes)
    return elements <= _TINY_ELEMENTS and size <= _TINY_BYTES


def widths_up_to(threads: int) -> list[int]:
    """The widths among which the scheduler may choose, widest first. Each is half of the one before."""
    widths = [threads]
    while widths[-1] > 1:
        widths.append(2 if widths[-1] == 3 else widths[-1] // 2)  # or 3 would go straight to 1
    return widths


def threads_for_whole(cores: int, preference: Preference) -> int:
    """For a step that has nothing beside it."""
    return 1 if preference is Preference.THROUGHPUT else cores


def count_threads(
    outlines: Sequence[StepOutline],
    cores: Mapping[str, int],
    rivals: Mapping[str, Collection[str]],
    preference: Preference,
) -> list[int]:
    """`rivals` names, for each device, the others that share its cores. The runtime's own steps are in neither."""
    producer = {name: step for step, outline in enumerate(outlines) for name in outline.outputs}
    before: list[set[int]] = []
    beside: list[set[str]] = [set() for _ in outlines]
    for step, outline in enumerate(outlines):
        direct = {producer[name] for name in outline.inputs if name in producer}
        before.append(direct.union(*(before[earlier] for earlier in direct)))
        for other in set(range(step)) - before[step]:
            small, large = sorted((len(outline.positions), len(outlines[other].positions)))
            if outlines[other].device in rivals.get(outline.device, ()) and small * _MINOR_BRANCH >= large:
                beside[step].add(outlines[other].device)
                beside[other].add(outline.device)
    return [
        max(1, threads_for_whole(cores.get(outline.device, 1), preference) // (1 + len(others)))
        for outline, others in zip(outlines, beside, strict=True)
    ]
