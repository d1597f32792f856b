"""Runs the benchmarks that are named, or all. Exits with 1 if a target is missed, or 2 if one cannot run."""

import sys

from benchmarks import (
    commands,
    coverage,
    decoding,
    devices,
    faults,
    footprint,
    functions,
    gpu,
    harness,
    load,
    loading,
    one_request,
    overhead,
    planning,
    programs,
    rude,
    rude_socket,
    serving,
    sharing,
    tflite,
    whole,
    widths,
)

BENCHMARKS = {
    each.__name__: each
    for group in (
        footprint,
        loading,
        overhead,
        one_request,
        decoding,
        sharing,
        functions,
        programs,
        commands,
        serving,
        rude,
        rude_socket,
        load,
        widths,
        devices,
        planning,
        tflite,
        whole,
        gpu,
        coverage,
        faults,
    )
    for each in group.BENCHMARKS
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
    sys.exit(harness.run({name: BENCHMARKS[name] for name in sys.argv[1:] or BENCHMARKS}))
