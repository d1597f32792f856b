import os
import subprocess
import sys

import pytest

from nnsched._observing.process_trees import ProcessTrees, TreeTime
from nnsched._os import process_table


def look(*members):
    return {pid: process_table.Entry(pid, 1, 0, False, own, reaped) for pid, own, reaped in members}


@pytest.mark.parametrize(
    ("looks", "seconds"),
    [
        pytest.param([[(2, 1, 3)]], 3, id="a child that was never seen"),
        pytest.param([[(2, 1, 0), (3, 2, 0)], [(2, 1, 3)]], 3, id="one that was"),
        pytest.param([[(2, 1, 0), (3, 2, 0)], [(2, 1, 0)], [(2, 1, 3)]], 3, id="one that is reaped during a look"),
        pytest.param([[(2, 1, 0), (3, 2, 0)], [(2, 2, 0)], [(2, 2, 0)], [(2, 2, 4)]], 7, id="an orphan, then a child"),
    ],
)
def test_each_second_counts_once(looks, seconds):
    time = TreeTime(look((2, 1, 0)))
    for members in looks:
        time.update(look(*members))
    assert time.seconds == seconds


def test_a_tree_has_the_time_of_descendants_that_live_and_that_came_and_went():
    burn = "import sys, time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\nsys.stdin.read()"
    script = 'read go; "$0" -IS -c "$1" </dev/null; ("$0" -IS -c "$1"; true); true'
    pipe, trees = subprocess.PIPE, ProcessTrees()
    with subprocess.Popen(["sh", "-c", script, sys.executable, burn], stdin=pipe, stdout=pipe) as shell:
        root = shell.pid, process_table.entry(shell.pid).started
        trees.survey([root], now=0)
        os.write(shell.stdin.fileno(), b"\n")
        assert shell.stdout.read(2) == b"\n\n"
        trees.survey([root], now=1)
    assert 0.35 < trees.busy_cores[root] < 0.55
