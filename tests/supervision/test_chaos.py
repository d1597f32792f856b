import subprocess
import sys
from pathlib import Path


def spell(script, *options):
    path = Path(__file__).parents[2] / "scripts" / script
    finished = subprocess.run([sys.executable, path, *options], capture_output=True, text=True)
    complaints = [line for line in finished.stderr.splitlines() if not line.startswith("INFO: Created TensorFlow Lite")]
    assert (finished.returncode, complaints) == (0, []), finished.stdout
    return finished.stdout


def test_a_short_spell_of_chaos():
    assert "'kills': 10" in spell("chaos_run.py", "--requests=4000", "--kills=10")


def test_a_short_spell_among_a_servers_programs():
    rude = "--rude=never reads", "--rude=many connections", "--rude=crashing model", "--rude-seconds=0.5"
    report = spell("chaos_programs.py", "--kills=4", *rude, "--restarts=1")
    assert all(each in report for each in ("'programs killed': 4", "'rude programs': 3", "'restarts': 1"))


def test_a_state_counts_the_results_that_its_callers_got():
    report = spell("chaos_states.py", "--requests=4000")
    assert "local: 40" in report and "connected: 40" in report
