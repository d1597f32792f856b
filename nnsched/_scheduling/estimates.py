"""How long each step of one plan takes: by the size of the request, the device and the width.

A route's `Estimates` give the `Size` of each set of input shapes. Sizes that agree to within an eighth in every
dimension share a `Profile`, which has the `Times` of each step, which have an `Estimate` for each variant. Each level
is a dict that fills itself on first use, so that a look-up costs no Python call.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence

from nnsched._scheduling.lengths import JobOverhead, Lengths
from nnsched._scheduling.plan import ScheduledPlan, StepNeeds, Variant, Widths
from nnsched._scheduling.tuning import LATELY, REMEMBERED, ROOM, SAMPLES, SMALL_PART

Shapes = tuple[tuple[int, ...], ...]

_SIZES_KEPT = 1024
_PADDED = -1  # in place of a size
# A width costs its time, times its threads to this power. So twice the threads have to be an eighth faster to pay.
_PRICE_OF_THREADS = math.log2(1 + SMALL_PART)


class Estimate:
    """Seconds, from the latest runs. Each figure is 0 until two runs agree on it, so one slow run decides nothing.

    `least` is the best that can be hoped for, `typical` is the median, and `safe` is seldom passed.
    """

    __slots__ = ("_finished", "_recent", "is_measured", "least", "runs", "safe", "typical")

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._finished: collections.deque[float] = collections.deque(maxlen=SAMPLES)
        self._recent: collections.deque[float] = collections.deque(maxlen=SAMPLES)  # with runs that were aborted
        self.least = self.typical = self.safe = 0.0
        self.runs, self.is_measured = 0, False

    def add(self, seconds: float, *, is_finished: bool = True) -> None:
        if is_finished:
            self._finished.append(seconds)
        elif seconds > self.typical:
            # Under overload, too low a `safe` starts every job too late, and then no run finishes to correct it.
            seconds *= ROOM
        else:
            return
        self._recent.append(seconds)
        self.runs += 1
        if self.runs > 1:
            finished, recent = sorted(self._finished), sorted(self._recent)
            if len(finished) > 1:
                self.least, self.typical = finished[0], finished[(len(finished) - 1) // 2]
            else:
                self.least = self.typical = 0.0  # in place of any guess
            second_slowest, median = recent[-2], recent[(len(recent) - 1) // 2]
            self.safe = min(second_slowest, ROOM * median)
            self.is_measured = self.safe > 0

    def guess(self, like: "Estimate", factor: float, *, at_worst: float = 0.0) -> None:
        """Take it to be `factor` times as long as `like`. A job with `ROOM` is in time even at a factor `at_worst`."""
        self.least, self.typical = like.least * factor, like.typical * factor
        self.safe = like.safe * max(factor, at_worst / ROOM)


class Times(dict[Variant, Estimate]):
    """The estimates of one step at about one size. A variant that has not run has a guess, from those that have."""

    def __init__(self, needs: StepNeeds, paces: dict[Variant, float]) -> None:
        """`paces` has each device's time against the first's, at whatever size they were last both measured."""
        self._needs, self._paces = needs, paces
        self.least = self.safe = 0.0  # of the fastest variant
        # A device goes by its widest variant in these two.
        self.widest: dict[Variant, int] = {}  # the place among its widths of the widest that pays
        self._measured: dict[Variant, Estimate] = {}  # that width's estimate, if any width has been measured there
        # Since another width was last tried.
        self.runs, self.core_seconds = 0, 0.0

    def __missing__(self, variant: Variant) -> Estimate:
        self._complete()
        return self.setdefault(variant, Estimate())

    def add(self, variant: Variant, seconds: float, *, is_finished: bool) -> None:
        estimate = self[variant]
        estimate.add(seconds, is_finished=is_finished)
        self.runs += 1
        self.core_seconds += seconds * variant.threads
        # Guessing the other variants is dear, so it is done only while this estimate is young, or has news.
        if len(self) == 1 and estimate.runs > 2:
            self.least, self.safe = estimate.least, estimate.safe
        elif estimate.runs < SAMPLES or not estimate.runs % SAMPLES or seconds < self.least:
            self._complete()

    def is_measured(self, widths: Widths) -> bool:
        return widths[0] in self._measured

    def forget(self, variants: Iterable[Variant]) -> None:
        for variant in variants:
            self[variant].forget()
        self._complete()

    def doubt(self, widths: Widths, now: float) -> None:
        """A device that is being avoided may have been measured at a bad moment. So it is tried again now and then."""
        runs = sum([each.runs for each in widths])
        unused = now - max([each.last_run for each in widths])
        if unused > LATELY and self.is_measured(widths):
            # After so few runs, even a request that has little time is risked on it, though ever more seldom.
            if runs < SAMPLES and unused > LATELY * 2**runs:
                self._paces.pop(widths[0], None)
                self.forget(widths)
            elif unused > REMEMBERED and runs >= SAMPLES:
                self.forget(widths)

    def _complete(self) -> None:
        """Guess each variant that has not been measured: from its device's other widths, or from another device."""
        known = {variant: self.get(variant) or Estimate() for widths in self._needs.devices for variant in widths}
        self.clear()  # which drops the variants of replicas that have gone
        self.update(known)
        devices, measured = self._needs.devices, {}
        for widths in devices:
            anchors = [variant for variant in widths if known[variant].is_measured]
            if anchors:
                self._interpolate(widths, anchors)
                measured[widths[0]] = known[widths[self.widest[widths[0]]]]
        self._measured = measured
        if not measured:
            self.least = self.safe = 0.0
            return
        reference, its_estimate = next(iter(measured.items()))
        pace = self._pace(reference)
        for widths in devices:
            if widths[0] in measured:
                self._paces[widths[0]] = pace * measured[widths[0]].safe / its_estimate.safe
            else:
                known[widths[0]].guess(its_estimate, self._pace(widths[0]) / pace)
                self._interpolate(widths, [widths[0]])
        self.least = min([each.least for each in known.values()])
        self.safe = min([each.safe for each in known.values()])

    def _pace(self, variant: Variant) -> float:
        return self._paces.get(variant, variant.declared_time)

    def _interpolate(self, widths: Widths, anchors: list[Variant]) -> None:
        """Guess one device's widths from the `anchors`, whose times are known, and find the widest that pays."""
        wider: Variant | None = None  # the nearest anchor that is at least as wide as the variant
        narrower = list(reversed(anchors))  # the anchors still to come, with the nearest last
        least_cost = math.inf
        for place, variant in enumerate(widths):
            if narrower and variant is narrower[-1]:
                wider = narrower.pop()
            elif wider and narrower:  # between two anchors: on a straight line, in logarithms
                way = math.log(wider.threads / variant.threads, wider.threads / narrower[-1].threads)
                self[variant].guess(self[wider], (self[narrower[-1]].safe / self[wider].safe) ** way)
            elif wider:  # narrower than any anchor: at worst, it slows down in proportion
                likely = _usual_time_on(variant.threads) / _usual_time_on(wider.threads)
                at_worst = wider.threads / variant.threads if self[wider].is_measured else 0.0
                self[variant].guess(self[wider], likely, at_worst=at_worst)
            else:  # wider than any anchor: it is hoped to gain in full, so that it is tried
                self[variant].guess(self[narrower[-1]], narrower[-1].threads / variant.threads)
            # By the fastest run, which a busy moment does not spoil. Threads are given up only on a measurement.
            cost = (self[variant].least or self[variant].safe) * variant.threads**_PRICE_OF_THREADS
            if cost < least_cost and (narrower or variant is wider):
                self.widest[widths[0]], least_cost = place, cost


class Profile(dict[int, Times]):
    """The times of each step, for requests or batches of about one size."""

    def __init__(self, estimates: "Estimates") -> None:
        self._steps, self._paces = estimates.plan.steps, estimates.paces
        self.refusing_since: float | None = None  # the first refusal since a request last succeeded

    def __missing__(self, step: int) -> Times:
        return self.setdefault(step, Times(self._steps[step], self._paces))


class Bucket(dict[int, Profile]):
    """The profiles of requests and batches that differ only in their number of cells, by that number.

    `per_cell` has the core-seconds of one cell, from the jobs that ran while there was a queue to batch from.
    """

    def __init__(self) -> None:
        self.per_cell: dict[tuple[int, str], Estimate] = collections.defaultdict(Estimate)  # by step and device

    def safe_for(self, cells: int, step: int, variant: Variant) -> float:
        """A size that has not been timed takes no longer for each cell than a smaller one, if there is any."""
        for smaller in sorted(self, reverse=True):
            if smaller > cells or step not in self[smaller]:
                continue
            safe = self[smaller][step][variant].safe
            if safe:
                return safe if smaller == _rounded(cells) else safe * cells / smaller
        return math.inf


class Size:
    """One exact set of input shapes, of a request or of a batch.

    Requests can be joined if their `row_shapes` are equal, and not None. Those leave out the padded axes, which are in
    `lengths`. `cells` is the rows times all the lengths. Requests of one `grade` have the same lengths to within an
    eighth, and those of one `band` to within a half.
    """

    __slots__ = ("band", "bucket", "cells", "grade", "lengths", "profile", "row_shapes", "rows")

    def __init__(self, estimates: "Estimates", shapes: Shapes, rows: int | None, lengths: Lengths = ()) -> None:
        """With no `rows` it cannot be joined, and `shapes` are whole. Otherwise they are its `row_shapes`."""
        self.rows = rows or 1
        self.row_shapes = shapes if rows else None
        self.lengths = lengths
        self.cells = self.rows * math.prod(lengths)
        self.grade = tuple(map(_rounded, lengths))
        octaves = tuple(map(int.bit_length, lengths))
        self.band = shapes, octaves
        rounded_shapes = tuple([tuple(map(_rounded, shape)) for shape in shapes])
        self.bucket = estimates.bucket((self.row_shapes is None, rounded_shapes, octaves))
        self.profile = estimates.profile(self.bucket, self.cells)


class Estimates(dict[Shapes, Size]):
    """All that one route has learnt, by the shapes of a request's inputs."""

    def __init__(self, plan: ScheduledPlan) -> None:
        self.plan = plan
        self.paces: dict[Variant, float] = {}  # see `Times`
        self.overheads: dict[Variant, JobOverhead] = collections.defaultdict(JobOverhead)  # if the plan pads
        self._by_rows = any(needs.max_rows > 1 for needs in plan.steps)  # the first axis of every input is a batch
        self._buckets: dict[Hashable, Bucket] = {}

    def __missing__(self, shapes: Shapes) -> Size:
        if len(self) >= _SIZES_KEPT:
            self.clear()  # no run is forgotten, as those are in the buckets
        if self._by_rows:
            # A request can be joined if all its inputs have the same number of rows, and that is not 0.
            first_axes = {shape[:1] for shape in shapes}
            if len(first_axes) == 1 and first_axes.isdisjoint([(), (0,)]):
                row_shapes, lengths = self._without_lengths(shapes)
                return self.setdefault(shapes, Size(self, row_shapes, shapes[0][0], lengths))
        return self.setdefault(shapes, Size(self, shapes, None))

    def _without_lengths(self, shapes: Shapes) -> tuple[Shapes, Lengths]:
        """The shapes of one row with its padded axes blanked out, and the lengths along those axes."""
        others, lengths = [list(shape) for shape in shapes], []
        for places in self.plan.padded:
            length, *differing = {shapes[index][position] for index, position in places}
            # Lengths that disagree, or are 0, are the request's own fault, which padding would hide.
            if differing or not length:
                return tuple([shape[1:] for shape in shapes]), ()
            lengths.append(length)
            for index, position in places:
                others[index][position] = _PADDED
        return tuple([tuple(shape[1:]) for shape in others]), tuple(lengths)

    def joined(self, sizes: Sequence[Size]) -> Size:
        """The size of a batch of these."""
        row_shapes = sizes[0].row_shapes
        assert row_shapes is not None
        rows = sum([size.rows for size in sizes])
        by_axis = zip(*[size.lengths for size in sizes], strict=True)
        return Size(self, row_shapes, rows, tuple(map(max, by_axis)))

    def bucket(self, key: Hashable) -> Bucket:
        if key not in self._buckets:
            if len(self._buckets) >= _SIZES_KEPT:
                del self._buckets[next(iter(self._buckets))]
            self._buckets[key] = Bucket()
        return self._buckets[key]

    def profile(self, bucket: Bucket, cells: int) -> Profile:
        cells = _rounded(cells)
        if cells not in bucket:
            bucket[cells] = Profile(self)
        return bucket[cells]


def _usual_time_on(threads: int) -> float:
    """Against the time on one thread, by Amdahl's law: in most models a small part of the work cannot be divided."""
    return SMALL_PART + (1 - SMALL_PART) / threads


def _rounded(size: int) -> int:
    """Down to four significant bits, which is within an eighth."""
    spare = max(0, size.bit_length() - 4)
    return size >> spare << spare
