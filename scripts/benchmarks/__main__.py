"""Runs the benchmarks that are named, or all. Exits with 1 if a target is missed."""

import asyncio
import sys

from benchmarks import coverage, faults, harness, load, overhead, planning

BENCHMARKS = {
    each.__name__: each for group in (overhead, load, planning, coverage, faults) for each in group.BENCHMARKS
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        asyncio.run(BENCHMARKS[name]())
    sys.exit(bool(harness.missed))
