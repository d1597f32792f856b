"""The load of chaos_run.py, from several programs on one server. They are killed and stopped, and so are its workers.
Then each rude program takes a turn beside that load, and then the server is killed or stopped, and started again.

It exits with 1 on a wrong value, a request left hanging, an error that is not nnsched's, a polite program that is
dropped or held up, a server that grows past its bound, or memory, descriptors or processes that the server has not
given back once all the programs have gone.
"""

import argparse
import asyncio
import collections
import contextlib
import math
import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import chaos_run
import chaos_states
import nnsched
import processes
import rude_programs
import servers

VICTIMS, CALLERS = 3, 4
MOST_GROWTH = 8 << 20  # bytes, however many programs have come; Python's heap keeps some of what its peak has needed
PROGRAM_MEMORY = 256 << 20
MOST_GROWTH_BESIDE_A_RUDE_PROGRAM = 2 * PROGRAM_MEMORY
TIGHT_MEMORY = chaos_run.TIGHT_MEMORY * 3 // 2  # each program has functions of its own, which are never unloaded
LATE_BESIDE_TROUBLE = 5  # seconds; the server ends all of a program's requests at once when that leaves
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

    async def count(self, model: nnsched.CompiledModel) -> None:
        """A state moves with each result and with nothing else, or says that it is lost."""
        state, results = model.state({"count": "next"}), 0
        while not self.is_over():
            try:
                seen = (await model.run({"step": [1]}, state=state))["seen"][0]
                if seen != results:
                    self.faults.append(f"a state was {seen - results:+} from the results that its caller had got")
                results = seen + 1
            except nnsched.StateLostError:
                state.reset()
                results = 0
            except (nnsched.ClosedError, nnsched.DeviceLostError, nnsched.ResourceExhaustedError):
                pass
            await asyncio.sleep(0.01)


def run_program(
    path: Path, subjects: dict[str, Any], faults: Faults, served: Any, *, seed: str, most_late: float, tight: bool
) -> None:
    async def main() -> None:
        program = Program(nnsched.Runtime.connect(path), subjects, argparse.Namespace(tight=tight))
        loop = asyncio.get_running_loop()
        program.faults, program.most_late = faults, most_late
        loop.add_signal_handler(signal.SIGTERM, setattr, program, "is_told_to_end", True)
        loop.set_exception_handler(lambda _, context: faults.append(str(context)))
        async with program.runtime as runtime, asyncio.TaskGroup() as tasks:
            for subject in subjects.values():
                with program.source_of(subject.source) as source:
                    subject.model = await chaos_run.compiled(runtime, source, **subject.options)
            tasks.create_task(program.count(await chaos_run.compiled(runtime, chaos_states.COUNTER)))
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
    def __init__(self, server: Any, faults: Faults, seed: int, *, tight: bool) -> None:
        self.done: collections.Counter[str] = collections.Counter()
        self.rude_pids: set[int] = set()
        self._server, self._faults, self._pick = server, faults, random.Random(seed)
        self._subjects, self._tight = chaos_run.make_subjects(seed), tight

    def run(self, kills: int) -> None:
        pick, steady = self._pick, self._start(chaos_run.LATE)
        victims = [self._start(math.inf) for _ in range(VICTIMS)]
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
            victims.append(self._start(math.inf))
        time.sleep(1)
        for program in steady, *victims:
            program.terminate()
        for program in steady, *victims:
            self._end(program, 0)
        if steady.served[0] < chaos_run.LEAST_SERVED * steady.served[1]:
            self._faults.append("too few of the untouched program's requests were served")

    def meet_rude_programs(self, kinds: Iterable[str], seconds: float) -> None:
        steady, pid = self._start(LATE_BESIDE_TROUBLE), self._server.pid
        self._expect_progress(steady, "a program did not start")
        most = processes.private_memory(pid) + MOST_GROWTH_BESIDE_A_RUDE_PROGRAM
        for kind in kinds:
            try:
                with rude_programs.running(kind, self._server.path) as rude:
                    self.rude_pids.add(rude)
                    time.sleep(seconds)
                    self._expect_progress(steady, f"the program that is {kind!r} held up another")
                    if processes.private_memory(pid) > most:
                        self._faults.append(f"the program that is {kind!r} grew the server past its bound")
            except ChildProcessError as error:
                self._faults.append(str(error))
            self.done["rude programs"] += 1
        steady.terminate()
        self._end(steady, 0)

    def restart(self, count: int, start_server: Callable[[], Any]) -> None:
        """Some of the servers end while the program is still opening its models on them."""
        steady = self._start(LATE_BESIDE_TROUBLE)
        self._expect_progress(steady, "a program did not start")
        for number in range(count):
            self.end_server(signal.SIGTERM if number % 2 else signal.SIGKILL)
            self._server = start_server()
            self.done["restarts"] += 1
            time.sleep(self._pick.random())
            if number == count - 1 or self._pick.random() < 0.5:
                self._expect_progress(steady, "a program did not rejoin")
        steady.terminate()
        self._end(steady, 0)

    def end_server(self, number: signal.Signals) -> None:
        server = self._server
        server.send_signal(number)
        if (status := server.wait()) != (0 if number is signal.SIGTERM else -number):
            self._faults.append(f"the server ended with {status}")
        for line in server.log:
            dropped = re.search(r"program_dropped.* pid=(\d+)", line)
            if (dropped and int(dropped[1]) not in self.rude_pids) or not line.startswith(("INFO", "WARNING")):
                self._faults.append(f"the server: {line.strip()}")

    def _expect_progress(self, program: Any, fault: str) -> None:
        before, until = program.served[0], time.monotonic() + chaos_run.HANGING
        while program.served[0] < before + 50 and program.is_alive() and time.monotonic() < until:
            time.sleep(0.05)
        if program.served[0] < before + 50:
            self._faults.append(fault)

    def _workers(self) -> list[int]:
        with nnsched.BlockingRuntime.connect(self._server.path) as runtime:
            return sorted(pid for device in runtime.devices.values() for pid in device.pids)

    def _start(self, most_late: float) -> Any:
        served = FORK.RawArray("q", 2)
        options = {"seed": str(self._pick.random()), "most_late": most_late, "tight": self._tight}
        arguments = self._server.path, self._subjects, self._faults, served
        (program := FORK.Process(target=run_program, args=arguments, kwargs=options, daemon=True)).start()
        program.served = served
        return program

    def _stop(self, victim: Any, steady: Any) -> None:
        os.kill(victim.pid, signal.SIGSTOP)
        self._expect_progress(steady, "a stopped program held up another")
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
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        folder = Path(name)
        arguments = "--program-memory", str(PROGRAM_MEMORY), "--cache-dir", folder / "cache", "--allow-code"
        if options.tight:
            arguments += f"--model-memory={TIGHT_MEMORY}", f"--unload-after={chaos_run.TIGHT_UNLOAD_AFTER}"
            running.enter_context(chaos_run.clearing(folder / "cache", options.seed))

        def start_server() -> Any:
            return running.enter_context(servers.server_process((), folder / "socket", arguments))

        (folder / "faults").touch()
        server, faults = start_server(), Faults(folder / "faults")
        spell = Spell(server, faults, options.seed, tight=options.tight)
        spell.run(options.kills // 10)  # which brings its heap near its peak
        spell.done.clear()
        before = at_rest(server.pid)
        spell.run(options.kills)
        # In a short spell, the heap has yet to level off.
        if options.kills >= 100 and at_rest(server.pid)[2] > before[2] + MOST_GROWTH:
            faults.append("the server has not given back all the memory that it took")
        spell.meet_rude_programs(options.rude or rude_programs.KINDS, options.rude_seconds)
        after = at_rest(server.pid)
        if after[:2] != before[:2]:
            faults.append("the server has not given back all the processes and descriptors that it took")
        spell.restart(options.restarts, start_server)
        spell.end_server(signal.SIGTERM)
        print(f"seed {options.seed}: {dict(spell.done)}")
        print(f"the first server's processes, descriptors and bytes: {before} before, {after} after")
        return (folder / "faults").read_text().splitlines()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos --programs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--rude", action="append", choices=rude_programs.KINDS, help="repeat it; default: every kind")
    parser.add_argument("--rude-seconds", type=float, default=10, help="for each kind of rude program, at least")
    parser.add_argument("--restarts", type=int, default=20)
    parser.add_argument("--tight", action="store_true", help="with too little memory, and files that do not last")
    chaos_run.conclude(main(parser.parse_args()))
