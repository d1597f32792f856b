"""How many threads each step gets."""

from collections.abc import Collection, Mapping, Sequence

from nnsched._options import Preference
from nnsched._planning.steps import Cut

# Each job side by side costs a process, so on a large machine the jobs get wider instead.
_MOST_SIDE_BY_SIDE = 8
# A branch this many times smaller than another is not worth a share of its cores. It runs before or after.
_MINOR_BRANCH = 4


def count_threads(
    cuts: Sequence[Cut], cores: Mapping[str, int], rivals: Mapping[str, Collection[str]], preference: Preference
) -> list[int]:
    """`rivals` names, for each device, the others that share its cores. The runtime's own steps are in neither."""
    if preference is Preference.THROUGHPUT:
        return [-(-cores.get(cut.device, 1) // _MOST_SIDE_BY_SIDE) for cut in cuts]

    producer = {name: step for step, cut in enumerate(cuts) for name in cut.outputs}
    before: list[set[int]] = []
    beside: list[set[str]] = [set() for _ in cuts]
    for step, cut in enumerate(cuts):
        direct = {producer[name] for name in cut.inputs if name in producer}
        before.append(direct.union(*(before[earlier] for earlier in direct)))
        for other in set(range(step)) - before[step]:
            small, large = sorted((len(cut.positions), len(cuts[other].positions)))
            if cuts[other].device in rivals.get(cut.device, ()) and small * _MINOR_BRANCH >= large:
                beside[step].add(cuts[other].device)
                beside[other].add(cut.device)
    return [max(1, cores.get(cut.device, 1) // (1 + len(others))) for cut, others in zip(cuts, beside, strict=True)]
