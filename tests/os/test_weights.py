"""Which means a command is weighed by. /proc and /sys are folders of the test's, and systemd is a stand-in."""

import errno
import os
import sys
from pathlib import Path

import pytest

from nnsched import Priority
from nnsched._os import scopes, weights

MANAGER = "/user.slice/user-1000.slice/user@1000.service"
TERMINAL = f"{MANAGER}/app.slice/vte-spawn-1.scope"
LOGIN = "/user.slice/user-1000.slice/session-3.scope"
# As systemd does, it answers first, and moves the process afterwards.
BUSCTL = f"""#!{sys.executable} -IS
import os, sys, time
os.chdir(os.path.dirname(sys.argv[0]))
name, _, count, *words = sys.argv[sys.argv.index("ssa(sv)a(sa(sv))") + 1 :]
given = {{}}
for _ in range(int(count)):
    key, kind = words.pop(0), words.pop(0)
    given[key] = [words.pop(0) for _ in range(int(words.pop(0)))] if kind == "au" else words.pop(0)
assert words == ["0"] and given["PIDs"] == [str(os.getppid())] and given["Slice"] == "-.slice"
if os.path.exists("refuses") or (os.path.exists("old") and "OOMPolicy" in given):
    sys.exit("refused")
if not os.fork():
    time.sleep(0.02)
    group = ({MANAGER!r} if "--user" in sys.argv else "") + "/" + name
    os.mkdir("sys/fs/cgroup" + group)
    for path, text in (f"sys/fs/cgroup{{group}}/cpu.weight", given["CPUWeight"]), ("proc/self/cgroup", "0::" + group):
        with open(path, "w") as file:
            file.write(text)
"""


class Machine:
    """With the CPU controller on, where it is not told otherwise. The process is an ordinary user's, at nice 0."""

    def __init__(self, root, monkeypatch):
        self.root, self.nice, self.user, self.is_leader = root, 0, 1000, False
        self.write("busctl", BUSCTL).chmod(0o755)
        self.write("run/systemd/system/any", "")
        self.write("proc/sys/kernel/sched_autogroup_enabled", "1\n")
        self.write("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
        monkeypatch.setenv("PATH", str(root))
        monkeypatch.setattr(os, "geteuid", lambda: self.user)
        monkeypatch.setattr(os, "getpriority", lambda *_: self.nice)
        monkeypatch.setattr(os, "setpriority", self._setpriority)
        monkeypatch.setattr(os, "sched_getscheduler", lambda _: os.SCHED_OTHER)
        monkeypatch.setattr(weights, "_has_the_session_to_itself", lambda: self.is_leader)
        monkeypatch.setattr(scopes, "_SECONDS_TO_ANSWER", 100)

    def _setpriority(self, which, who, nice):
        if nice < self.nice and self.user:
            raise PermissionError
        self.nice = nice

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def put_in(self, group, *, controllers="cpu memory pids"):
        self.write("proc/self/cgroup", f"0::{group}\n")
        self.write("sys/fs/cgroup/cgroup.subtree_control", controllers)
        for each in Path(group), *Path(group).parents[:-1]:
            self.write(f"sys/fs/cgroup{each}/cgroup.controllers", controllers)
            self.write(f"sys/fs/cgroup{each}/memory.max", "max\n")
            if "cpu" in controllers:
                self.write(f"sys/fs/cgroup{each}/cpu.weight", "100\n")
                self.write(f"sys/fs/cgroup{each}/cpu.max", "max 100000\n")

    def weigh(self, priority=Priority.LOW, **options):
        return weights.weigh(priority, root=self.root, **options)

    @property
    def group(self):
        return scopes.group_of("self", self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("user", "group", "priority", "top", "weight"),
    [
        (1000, TERMINAL, Priority.LOW, MANAGER, "1"),
        (1000, TERMINAL, Priority.HIGH, MANAGER, "1000"),
        (0, LOGIN, Priority.LOW, "", "1"),
    ],
)
def test_a_command_in_a_scope_gets_one_of_its_own_at_the_top(machine, user, group, priority, top, weight):
    machine.user = user
    machine.put_in(group)
    assert machine.weigh(priority) == ("scope", None)
    assert machine.group.startswith(f"{top}/nnsched-") and machine.nice == 0
    assert (machine.root / f"sys/fs/cgroup{machine.group}/cpu.weight").read_text() == weight


@pytest.mark.parametrize(("server", "is_short"), [(TERMINAL, False), ("/system.slice/nnsched.service", True)])
def test_a_users_scope_does_not_count_against_a_server_outside(machine, server, is_short):
    machine.put_in(TERMINAL)
    machine.write("old", "")
    machine.write("proc/7/cgroup", f"0::{server}\n")
    rank = machine.weigh(server=7)
    assert rank.mechanism == "scope" and ("only inside user@1000.service" in str(rank.shortfall)) == is_short


@pytest.mark.parametrize(
    ("user", "group", "file", "text"),
    [
        pytest.param(0, "/system.slice/camera.service", "any", "", id="a service"),
        pytest.param(0, "/system.slice/runner.service/job.scope", "any", "", id="a part of one"),
        pytest.param(1000, f"{MANAGER}/app.slice/indexer.service", "any", "", id="a user's service"),
        pytest.param(1000, LOGIN, "any", "", id="a login"),
        pytest.param(1001, TERMINAL, "any", "", id="another user's terminal"),
        pytest.param(1000, TERMINAL, f"sys/fs/cgroup{TERMINAL}/memory.max", "1000000", id="a limit"),
        pytest.param(0, LOGIN, "sys/fs/cgroup/user.slice/cpu.max", "50000 100000", id="a quota further up"),
        pytest.param(1000, TERMINAL, f"sys/fs/cgroup{MANAGER}/cgroup.controllers", "memory", id="no delegation"),
        pytest.param(1000, TERMINAL, "refuses", "", id="a refusal"),
        pytest.param(1000, TERMINAL, "busctl", "not a program", id="a broken busctl"),
    ],
)
def test_otherwise_it_stays_in_its_group_and_hears_that_nice_counts_only_there(machine, user, group, file, text):
    machine.user, machine.is_leader = user, True
    machine.put_in(group)
    machine.write(file, text)
    rank = machine.weigh()
    assert (rank.mechanism, machine.nice, machine.group) == ("nice", 19, group)
    assert "only inside its control group" in rank.shortfall


def test_a_service_that_has_the_weight_already_needs_nothing(machine):
    machine.put_in("/system.slice/indexer.service")
    machine.write("sys/fs/cgroup/system.slice/indexer.service/cpu.weight", "1\n")
    assert (machine.weigh(), machine.nice) == (("cgroup", None), 0)
    assert "CAP_SYS_NICE" in machine.weigh(Priority.HIGH).shortfall


def test_where_the_controller_is_off_it_stays_off_and_the_autogroup_is_tried_until_it_is_taken(machine, monkeypatch):
    machine.user, machine.is_leader = 0, True
    machine.put_in(LOGIN, controllers="memory pids")
    refusals, write = [OSError(errno.EAGAIN, "")] * 3, Path.write_text

    def write_when_it_may(path, text):
        if refusals:
            raise refusals.pop()
        write(path, text)

    monkeypatch.setattr(Path, "write_text", write_when_it_may)
    monkeypatch.setattr(weights, "_SECONDS_TO_RETRY", 100)
    assert (machine.weigh(), machine.nice, machine.group) == (("autogroup", None), 0, LOGIN)
    assert (machine.root / "proc/self/autogroup").read_text() == "19"


@pytest.mark.parametrize(("is_top", "mechanism"), [(True, "autogroup"), (False, "nice")])
def test_in_version_1_a_container_is_told_from_the_top_group(machine, is_top, mechanism):
    machine.is_leader = True
    machine.write("proc/self/cgroup", "1:cpu,cpuacct:/\n")
    machine.write("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n")
    for name in "cpu.shares", "release_agent" if is_top else "tasks":
        machine.write(f"sys/fs/cgroup/cpu/{name}", "")
    assert machine.weigh().mechanism == mechanism


@pytest.mark.parametrize("has_autogroups", [True, False])
def test_nice_is_enough_only_with_no_autogroups(machine, has_autogroups):
    machine.write("proc/sys/kernel/sched_autogroup_enabled", str(int(has_autogroups)))
    rank = machine.weigh()
    assert (rank.mechanism, machine.nice, "its session" in str(rank.shortfall)) == ("nice", 19, has_autogroups)


@pytest.mark.parametrize(("before", "after", "is_short"), [(5, 5, True), (0, -10, False), (-15, -15, False)])
def test_not_even_root_has_its_nice_undone(machine, before, after, is_short):
    machine.user, machine.nice = 0, before
    machine.write("proc/sys/kernel/sched_autogroup_enabled", "0")
    rank = machine.weigh(Priority.HIGH)
    assert (rank.mechanism, machine.nice, bool(rank.shortfall)) == ("nice", after, is_short)


def test_a_real_time_command_hears_that_it_cannot_be_low(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getscheduler", lambda _: os.SCHED_FIFO | os.SCHED_RESET_ON_FORK)
    assert "real-time" in machine.weigh().shortfall
