"""A connected neighbour's tiny requests beside each rude program, and the server's memory meanwhile."""

import asyncio
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import nnsched
import rude_programs
import servers
from benchmarks.harness import p99_ms, remark, report

_SECONDS_TO_BEGIN, _SECONDS, _SECONDS_APART = 1.2, 3.0, 0.003
_PROGRAM_MIB = 128
_MOST_GROWTH_MIB = 2 * _PROGRAM_MIB + 100  # as the manual states it


def _mebibytes(server: Any) -> int:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) >> 10


async def _beside(kind: str, server: Any) -> tuple[float, int]:
    """The neighbour's p99 in milliseconds, and the most that the server had."""
    times, most = [], 0
    with rude_programs.running(kind, server.path):
        async with nnsched.Runtime.connect(server.path) as runtime:
            model = await runtime.compile(rude_programs.parse("(float[N] x) => (float[N] y) { y = Neg(x) }"))
            await asyncio.sleep(_SECONDS_TO_BEGIN)
            until = time.monotonic() + _SECONDS
            while time.monotonic() < until:
                start = time.perf_counter()
                await model.run({"x": rude_programs.X})
                times.append(time.perf_counter() - start)
                most = max(most, _mebibytes(server))
                await asyncio.sleep(_SECONDS_APART)
    return p99_ms(times), most


async def rude_programs_beside() -> None:
    with tempfile.TemporaryDirectory() as cache:
        arguments = "--program-memory", f"{_PROGRAM_MIB}M", "--cache-dir", cache
        with servers.server_process(arguments=arguments) as server:
            usual, at_rest = await _beside("polite", server)
            results = {kind: await _beside(kind, server) for kind in rude_programs.KINDS if kind != "polite"}
            again, _ = await _beside("polite", server)
    remark(f"p99 beside a polite, saturating program: {usual:.1f} ms before the others, and {again:.1f} after")
    for kind, (ms, memory) in results.items():
        detail = f"{ms:.1f} ms; the server had {memory} MiB"
        report(f"a neighbour's p99 beside {kind!r}, against a polite one", 2 * ms / (usual + again), detail, at_most=2)
    growth = max(memory for _, memory in results.values()) - at_rest
    report(
        "the server's growth beside rude programs", growth, f"from {at_rest} MiB", at_most=_MOST_GROWTH_MIB, unit=" MiB"
    )


BENCHMARKS = [rude_programs_beside]
