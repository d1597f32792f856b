"""Prints how the scheduler and its alternatives fare on simulated machines. Exits with 1 if a target is missed."""

import argparse
import functools
import sys

from simulation.machine import Machine, Outcome
from simulation.peers import EarliestDeadlineFirst, best_partition
from simulation.runtime import SimulatedRuntime
from simulation.workloads import BULK, Capacity, mixed

IN_TIME, BULK_PART, OVERLOADED = 0.999, 0.9, 0.97
REQUESTS, WARM_UP = 10_000, 12.0  # for each run; and seconds in which workers, replicas and estimates come about


def play(policy, capacity: Capacity, load: float, *, bulk: bool, seed: int) -> Outcome:
    machine = Machine(capacity.cores, capacity.accelerators, seed)
    traffic = mixed(load * capacity.work(), cores=capacity.cores, accelerators=capacity.accelerators, bulk=bulk)
    seconds = max(5.0, REQUESTS / sum(each.rate for each in traffic))
    return machine.play(policy(machine, traffic), traffic, warm_up=WARM_UP, seconds=seconds)


def figures(policy, capacity: Capacity, seed: int) -> tuple[float, float, float]:
    """At 70%: the part in time, and bulk work's part of the rest. At 200%: the part of the capacity that is in time."""
    usual = play(policy, capacity, 0.7, bulk=True, seed=seed)
    overloaded = play(policy, capacity, 2, bulk=False, seed=seed)
    bulk = usual.rates()[BULK] / capacity.rest(0.7 * capacity.work())
    return usual.in_time(), bulk, capacity.part_used_by(overloaded.rates())


def partition_figures(capacity: Capacity) -> tuple[float, float]:
    work = 0.7 * capacity.work()
    traffic = mixed(work, cores=capacity.cores, accelerators=capacity.accelerators, bulk=False)
    seconds = max(2.0, REQUESTS / 4 / sum(each.rate for each in traffic))
    in_time, bulk = best_partition(traffic, capacity.cores, capacity.accelerators, seconds)
    return in_time, bulk / capacity.rest(work)


def sustained(policy, capacity: Capacity, seed: int) -> float:
    """The most load, as a part of the capacity, at which the target for deadlines holds."""
    low, high = 0.0, 1.0
    for _ in range(6):
        load = (low + high) / 2
        is_met = play(policy, capacity, load, bulk=True, seed=seed).in_time() >= IN_TIME
        low, high = (load, high) if is_met else (low, load)
    return low


def main() -> bool:
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8, 16, 64])
    parser.add_argument("--accelerators", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--throughput", action="store_true", help="give every model that preference")
    parser.add_argument("--alone", action="store_true", help="leave the alternatives out")
    parser.add_argument("--sustained", action="store_true", help="search for the most load that is 99.9%% in time")
    options, is_met = parser.parse_args(), True
    ours = functools.partial(SimulatedRuntime, throughput=options.throughput)
    print("Each policy: in time at 70% of the capacity; bulk work's part of the rest; capacity in time at 200%")
    for capacity in (Capacity(cores, count) for cores in options.cores for count in options.accelerators):
        line = f"{capacity.cores:3} cores, {capacity.accelerators} accelerators:"
        if options.sustained:
            print(line, f"{sustained(ours, capacity, options.seed):.0%} of the capacity is sustained", flush=True)
            continue
        in_time, bulk, overloaded = figures(ours, capacity, options.seed)
        is_good = in_time >= IN_TIME and bulk >= BULK_PART and overloaded >= OVERLOADED
        line = f"{'ok  ' if is_good else 'MISS'} {line} nnsched {in_time:7.2%} {bulk:4.0%} {overloaded:6.1%}"
        if not options.alone:
            plain = figures(lambda machine, _: EarliestDeadlineFirst(machine), capacity, options.seed)
            line += " | earliest deadline first {:7.2%} {:4.0%} {:6.1%}".format(*plain)
            line += " | best partition {:7.2%} {:4.0%}".format(*partition_figures(capacity))
        print(line, flush=True)
        is_met &= is_good
    return is_met


if __name__ == "__main__":
    sys.exit(not main())
