"""The load of chaos_run.py, from several programs on one server. They are killed and stopped, and so are its workers.

It exits with 1 on a wrong value, a request left hanging, an error that is not nnsched's, a dropped program, or
memory, descriptors or processes that the server has not given back once all the programs have gone.
"""

import argparse
import asyncio
import collections
import contextlib
import math
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import chaos_run
import nnsched
import processes
import servers

VICTIMS, CALLERS = 3, 4
MOST_GROWTH = 8 << 20  # bytes, however many programs have come; Python's heap keeps some of what its peak has needed
SECONDS_TO_SETTLE = 20
FORK = multiprocessing.get_context("fork")


class Faults:
    """Each goes to a file at once, since its program may be killed at any moment."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, fault: str) -> None:
        with open(self._path, "a") as file:
            print(fault, file=file)


class Program(chaos_run.Chaos):
    """It runs until SIGTERM."""

    is_told_to_end = False

    def is_over(self) -> bool:
        return self.is_told_to_end


def run_program(
    path: Path, subjects: dict[str, Any], faults: Faults, served: Any, *, seed: str, is_victim: bool
) -> None:
    async def main() -> None:
        program, loop = Program(nnsched.Runtime.connect(path), subjects, None), asyncio.get_running_loop()
        program.faults, program.most_late = faults, math.inf if is_victim else chaos_run.LATE
        loop.add_signal_handler(signal.SIGTERM, setattr, program, "is_told_to_end", True)
        loop.set_exception_handler(lambda _, context: faults.append(str(context)))
        async with program.runtime as runtime, asyncio.TaskGroup() as tasks:
            for subject in subjects.values():
                while subject.model is None:
                    with contextlib.suppress(nnsched.DeviceLostError):
                        subject.model = await runtime.compile(subject.source, **subject.options)
            tasks.create_task(program.recompile(random.Random(seed)))
            for number in range(CALLERS):
                tasks.create_task(program.call(random.Random(f"{seed} {number}")))
            while not program.is_over():
                await asyncio.sleep(0.1)
                served[:] = program.outcomes["served"], program.outcomes.total()
        for each in program.kept:
            program.check_scribbles(*each)

    asyncio.run(main())


class Spell:
    def __init__(self, server: Any, faults: Faults, seed: int) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self._server, self._faults, self._pick = server, faults, random.Random(seed)
        self._subjects = chaos_run.make_subjects(seed)

    def run(self, kills: int) -> None:
        pick, steady = self._pick, self._start(is_victim=False)
        victims = [self._start(is_victim=True) for _ in range(VICTIMS)]
        while not steady.served[0] and steady.is_alive():
            time.sleep(0.1)
        for _ in range(kills):
            time.sleep(pick.random())
            victim = victims.pop(pick.randrange(VICTIMS))
            if pick.random() < 0.5:
                self._stop(victim, steady)
            if pick.random() < 0.3 and (workers := self._workers()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pick.choice(workers), signal.SIGKILL)
                    self.done["workers killed"] += 1
            victim.kill()
            self._end(victim, -signal.SIGKILL)
            self.done["programs killed"] += 1
            victims.append(self._start(is_victim=True))
        time.sleep(1)
        for program in steady, *victims:
            program.terminate()
        for program in steady, *victims:
            self._end(program, 0)
        if steady.served[0] < chaos_run.LEAST_SERVED * steady.served[1]:
            self._faults.append("too few of the untouched program's requests were served")

    def _workers(self) -> list[int]:
        with nnsched.BlockingRuntime.connect(self._server.path) as runtime:
            return sorted(pid for device in runtime.devices.values() for pid in device.pids)

    def _start(self, *, is_victim: bool) -> Any:
        served, options = FORK.RawArray("q", 2), {"seed": str(self._pick.random()), "is_victim": is_victim}
        arguments = self._server.path, self._subjects, self._faults, served
        (program := FORK.Process(target=run_program, args=arguments, kwargs=options, daemon=True)).start()
        program.served = served
        return program

    def _stop(self, victim: Any, steady: Any) -> None:
        os.kill(victim.pid, signal.SIGSTOP)
        before, until = steady.served[0], time.monotonic() + chaos_run.HANGING
        while steady.served[0] < before + 50 and time.monotonic() < until:
            time.sleep(0.05)
        if time.monotonic() >= until:
            self._faults.append("a stopped program held up another")
        self.done["programs stopped"] += 1
        if self._pick.random() < 0.5:
            os.kill(victim.pid, signal.SIGCONT)
            time.sleep(0.3)

    def _end(self, program: Any, expected: int) -> None:
        program.join(chaos_run.HANGING)
        if program.exitcode != expected:
            self._faults.append(f"a program ended with {program.exitcode}")
        self.done["served"] += program.served[0]


def at_rest(pid: int) -> tuple[int, int, int]:
    """The server's processes, its descriptors and its memory, once its idle children have gone."""
    until = time.monotonic() + SECONDS_TO_SETTLE
    while len(processes.descendants(pid)) > 1 and time.monotonic() < until:
        time.sleep(0.2)
    time.sleep(1.5)  # it forgets them at its next look
    memory = processes.private_memory(pid) + processes.unmapped_memory([pid])
    return len(processes.descendants(pid)), processes.descriptors(pid), memory


def main(options: argparse.Namespace) -> list[str]:
    with tempfile.NamedTemporaryFile("r") as file, servers.server_process(()) as server:
        faults = Faults(Path(file.name))
        spell = Spell(server, faults, options.seed)
        spell.run(options.kills // 10)  # which brings its heap near its peak
        spell.done.clear()
        before = at_rest(server.pid)
        spell.run(options.kills)
        after = at_rest(server.pid)
        print(f"seed {options.seed}: {dict(spell.done)}")
        print(f"the server's processes, descriptors and bytes: {before} before, {after} after")
        # In a short spell, the heap has yet to level off.
        if after[:2] != before[:2] or (options.kills >= 100 and after[2] > before[2] + MOST_GROWTH):
            faults.append("the server has not given back all that it took")
        server.terminate()
        server.wait()
        for line in server.log:
            if "program_dropped" in line or not line.startswith(("INFO", "WARNING")):
                faults.append(f"the server: {line.strip()}")
        return file.read().splitlines() + [f"the server ended with {server.wait()}"] * bool(server.wait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos --programs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200)
    chaos_run.conclude(main(parser.parse_args()))
