"""How many cores some processes keep busy, each with all its descendants."""

import collections
from collections.abc import Iterable, Mapping

from nnsched._observing.time_use import RecentRate
from nnsched._os import process_table
from nnsched._os.process_table import Entry


class TreeTime:
    """Adds up a tree's CPU time from looks at its members.

    A child that comes and goes between two looks shows only in what its parent has `reaped`. So does the whole life of
    one that had been seen, and that part must not count twice.
    """

    def __init__(self, members: Mapping[int, Entry]) -> None:
        self.members, self.seconds = members, 0.0
        self._unreaped = 0.0

    def update(self, members: Mapping[int, Entry]) -> None:
        before = {(each.pid, each.started): each for each in self.members.values()}
        reaped = 0.0
        for member in members.values():
            earlier = before.pop((member.pid, member.started), None)
            self.seconds += member.own - (earlier.own if earlier else 0)
            reaped += member.reaped - (earlier.reaped if earlier else 0)
        gone = sum(each.own + each.reaped for each in before.values())
        counted = gone + self._unreaped
        self.seconds += max(0, reaped - counted)
        # A parent may have been read just before it reaped. That shows at the next look, and an orphan's time never.
        self._unreaped = min(gone, max(0, counted - reaped))
        self.members = members


class ProcessTrees:
    """A root is a pid with the time at which it started. `busy_cores` may be read while another thread surveys."""

    def __init__(self) -> None:
        self.busy_cores: dict[tuple[int, int], float] = {}
        self._trees: dict[tuple[int, int], tuple[TreeTime, RecentRate]] = {}
        self._parents: dict[int, int] = {}

    def survey(self, roots: Iterable[tuple[int, int]], now: float) -> None:
        """To be called once a second. It blocks."""
        self._trees, earlier = {}, self._trees
        children = self._children()
        for root in roots:
            if root in earlier:
                time, rate = earlier[root]
                time.update(_descend(time.members, children))
                rate.mark(now, time.seconds)
            else:
                time, rate = TreeTime(_descend([root[0]], children)), RecentRate(now)
            self._trees[root] = time, rate
        self.busy_cores = {root: rate.until(now, time.seconds) for root, (time, rate) in self._trees.items()}

    def clear(self) -> None:
        """For when surveys stop, as pids come to mean other processes meanwhile."""
        self.busy_cores, self._trees, self._parents = {}, {}, {}

    def _children(self) -> Mapping[int, list[int]]:
        """Not every kernel lists a process's children. Each parent is read once, as a machine may have thousands."""
        alive = process_table.pids()
        self._parents = {pid: parent for pid, parent in self._parents.items() if pid in alive and parent in alive}
        for found in filter(None, map(process_table.entry, alive - self._parents.keys())):
            self._parents[found.pid] = found.parent
        children = collections.defaultdict(list)
        for pid, parent in self._parents.items():
            children[parent].append(pid)
        return children


def _descend(known: Iterable[int], children: Mapping[int, list[int]]) -> dict[int, Entry]:
    """From all the members that are known, so that one whose parent has ended still counts. Parents are read first."""
    members: dict[int, Entry] = {}
    waiting = collections.deque(known)
    while waiting:
        pid = waiting.popleft()
        found = None if pid in members else process_table.entry(pid)
        if found:
            members[pid] = found
            waiting.extend(children.get(pid, ()))
    return members
