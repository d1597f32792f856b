"""Commands that have no ONNX Runtime, under `nnsched exec`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import nnsched
from nnsched._api.blocking import status_of_server
from nnsched._os import machine, weights
from servers import server_process

NNSCHED = [sys.executable, "-m", "nnsched"]

needs_no_nice = pytest.mark.skipif(weights.niceness() != 0, reason="the tests themselves are run with nice")
needs_autogroups = pytest.mark.skipif(
    machine.setting(Path("/proc/sys/kernel/sched_autogroup_enabled")) != "1" or bool(weights._cpu_group(Path("/"))),
    reason="autogroups do not count here",
)


@pytest.fixture(autouse=True)
def path(monkeypatch):
    """A socket on which nothing listens yet. No command gets a scope from this machine's own systemd."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "busctl").symlink_to("/bin/false")
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        monkeypatch.setenv("NNSCHED_SOCKET", f"{folder}/socket")
        monkeypatch.delenv("NNSCHED_EXEC", raising=False)
        yield Path(folder, "socket")


def under(*options):
    return [*NNSCHED, "exec", *options, "--"]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_it_imports_nothing_slow_while_a_program_gets_every_name_at_once(tmp_path):
    (script := tmp_path / "bin/nnsched").parent.mkdir()
    script.write_text("from nnsched._cli import main\nmain()")
    for start in ["-m", "nnsched"], [script]:
        imported = {
            line.split()[-1] for line in run(sys.executable, "-Ximporttime", *start, "exec", "true").stderr.splitlines()
        }
        assert "nnsched._os.weights" in imported and not imported & {
            "anyio",
            "asyncio",
            "msgspec",
            "numpy",
            "rich",
            "typer",
        }
    (tmp_path / "app.py").write_text("import nnsched\nprint(set(nnsched.__all__) - set(vars(nnsched)))")
    assert run(sys.executable, "-m", "app", cwd=tmp_path).stdout == "set()\n"


def test_a_name_that_was_left_out_is_the_same_when_it_comes_late(monkeypatch):
    names = {name: getattr(nnsched, name) for name in nnsched.__all__}
    for name in names:
        monkeypatch.delattr(nnsched, name)
    assert set(dir(nnsched)) > names.keys()
    assert {name: getattr(nnsched, name) for name in names} == names


def test_the_help_describes_it():
    assert "Run any command" in run(*NNSCHED, "--help").stdout
    assert "--priority {low,medium,high}" in run(*NNSCHED, "exec", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--priority", "top", "true"], 2, "invalid choice: 'top'"),
        (["--timeout", "nan", "true"], 2, "expected seconds from 0 to a year"),
        (["--socket", "", "true"], 2, "expected a path"),
        (["--"], 2, "no command"),
        (["absent"], 127, "cannot run 'absent'"),
        (["/"], 126, "cannot run '/'"),
    ],
)
def test_a_mistake_is_named(arguments, status, message):
    ran = run(*NNSCHED, "exec", *arguments)
    assert ran.returncode == status and message in ran.stderr.splitlines()[-1]


def test_the_process_is_as_it_would_be_without_it():
    def start():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.close(0)
        os.close(2)

    look = 'ls /proc/$$/fd; cut -d" " -f 4-7 /proc/$$/stat; echo "$@"; exit 7'
    for command in ["sh", "-c", look, "sh", "--", "--help"], ["grep", "^Sig[BIC]", "/proc/self/status"]:
        plain, ranked = (run(*each, *command, preexec_fn=start) for each in ([], under("--priority", "low")))
        assert plain.stdout and (ranked.returncode, ranked.stdout) == (plain.returncode, plain.stdout)


def test_a_service_keeps_ignoring_sigpipe():
    script = 'SYSTEMD_EXEC_PID=$$ exec "$@" sh -c "kill -PIPE $$; echo alive"'
    assert run("sh", "-c", script, "sh", *under()).stdout == "alive\n"


@pytest.mark.parametrize(
    ("own", "added"),
    [
        ({}, {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}),
        ({"OMP_WAIT_POLICY": "active"}, {"OPENBLAS_THREAD_TIMEOUT": "4"}),
        ({"GOMP_SPINCOUNT": "9", "OPENBLAS_THREAD_TIMEOUT": "9"}, {}),
    ],
)
def test_the_environment_gains_only_what_stops_spinning_and_leads_to_the_server(own, added, tmp_path):
    (runtime := tmp_path / "run").mkdir(0o700)
    own = own | {"XDG_RUNTIME_DIR": str(runtime), "PYTHONPATH": "/own"}
    found = dict(line.split("=", 1) for line in run(*under("--timeout", "2"), "env", env=own).stdout.splitlines())
    terms, site = json.loads(found.pop("NNSCHED_EXEC")), Path(nnsched.__file__).parent / "_ort/site"
    assert found == own | added | {"PYTHONPATH": f"{site}:/own"}
    assert (terms["timeout"], terms["socket"]) == (2, f"{runtime}/nnsched/socket")


@needs_no_nice
@pytest.mark.parametrize(
    ("before", "priority", "nice", "said"),
    [
        (under(), "MEDIUM", 0, ""),
        (["nice", "-n", "5", *under()], "LOW", 5, ""),
        (["nice", "-n", "5", *under("--priority", "high")], "HIGH", 5, "started with nice"),
        ([*under("--priority", "low"), *under()], "LOW", 19, ""),
        ([*under("--priority", "low"), *under("--priority", "high")], "HIGH", 19, "under a low command"),
        ([*under(), "nice", "-n", "5", *under()], "LOW", 5, ""),
    ],
)
def test_nice_and_an_outer_exec_are_honoured_and_a_missing_server_is_said_once(before, priority, nice, said):
    shell = "sh", "-c", '"$@"; true', "sh"  # whose session has nothing else, that a niced command would wait for
    ran = run(*shell, *before, "sh", "-c", "printenv NNSCHED_EXEC PYTHONPATH; nice", start_new_session=True)
    terms, paths, niceness = ran.stdout.splitlines()
    assert (json.loads(terms)["priority"], int(niceness), paths.count("_ort/site")) == (priority, nice, 1)
    assert said in ran.stderr and ran.stderr.count("no server listens") == 1


@needs_no_nice
@needs_autogroups
@pytest.mark.parametrize(
    ("script", "nice"),
    [
        pytest.param('exec "$@"', 19, id="its own"),
        pytest.param('"$@"; true', 0, id="a shell's"),
        pytest.param('(while kill -0 $$; do sleep 0.1; done) >/dev/null 2>&1 & exec "$@"', 0, id="shared"),
        pytest.param('exec 3<>$TERMINAL; exec "$@"', 0, id="a terminal's"),
    ],
)
def test_it_sets_the_autogroup_only_of_a_session_of_its_own(script, nice):
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        command = "sh", "-c", script, "sh", *under("--priority", "low"), "cat", "/proc/self/autogroup"
        ran = run(*command, start_new_session=True, env=os.environ | {"TERMINAL": os.ttyname(theirs)})
    assert ran.stdout.endswith(f" nice {nice}\n")
    assert ("cat is not fully low: it has only nice" in ran.stderr) == (nice == 0)


@contextlib.contextmanager
def command(*arguments):
    """It has started once it has printed a line, and ends with its input."""
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def listed(path, is_enough):
    with nnsched.BlockingRuntime.connect(path) as runtime:
        while not is_enough(found := {each["pid"]: each for each in status_of_server(runtime)["programs"]}):
            time.sleep(0.05)
    return found


@needs_no_nice
def test_status_lists_commands_from_before_the_server_and_from_before_its_restart(path):
    child = "import os, sys, nnsched\nwith nnsched.BlockingRuntime.connect(): print(flush=True); sys.stdin.read()"
    busy = "echo; while read -t 0.001; [ $? -gt 128 ]; do /bin/true; done"
    with contextlib.ExitStack() as commands:
        early = commands.enter_context(command(*under("--priority", "low"), "sh", "-c", "echo; cat; true"))
        with server_process(path=path):
            # With no environment, only the server's own record can tell of this one.
            late = commands.enter_context(command(*under(), "env", "-i", "bash", "-c", busy))
            with command(*under(), "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", child) as parent:
                found = listed(path, lambda found: len(found) == 4 and found[late.pid]["share"] > 0)
            (connected,) = found.keys() - {early.pid, late.pid, parent.pid}
            assert (found[connected]["within"], found[connected]["priority"]) == (parent.pid, "medium")
        with server_process(path=path):
            found = listed(path, bool)
    ranks = {pid: (each["name"], each["priority"], each["mechanism"]) for pid, each in found.items()}
    assert ranks == {early.pid: ("sh", "low", "nice"), late.pid: ("env", "medium", "none")}
