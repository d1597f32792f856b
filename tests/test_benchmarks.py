"""How scripts/bench ends."""

import pytest

from benchmarks import harness


async def meets():
    harness.report("speed", 0.5, "", at_most=1)


async def misses():
    harness.report("speed", 1.5, "", at_most=1)


async def lacks_a_device():
    raise harness.CannotRunError("there is no GPU")


async def lacks_a_peer():
    harness.report_not_run("the peer", "it is not installed")
    await meets()


async def fails():
    raise OSError("no nginx")


async def measures_nothing():
    pass


@pytest.mark.parametrize(
    ("benchmark", "status", "said"),
    [
        (meets, 0, "2 met, 0 missed, 0 not run"),
        (misses, 1, "1 met, 1 missed, 0 not run"),
        (lacks_a_device, 2, "NOT RUN first: there is no GPU"),
        (lacks_a_peer, 2, "NOT RUN the peer: it is not installed"),
        (fails, 2, "NOT RUN first: it failed with OSError('no nginx')"),
        (measures_nothing, 2, "NOT RUN first: it reported no figure"),
    ],
)
def test_run_passes_only_if_every_benchmark_ran_and_met_its_targets(benchmark, status, said, monkeypatch, capsys):
    for name in "met", "missed", "unmeasured":
        monkeypatch.setattr(harness, name, [])
    assert harness.run({"first": benchmark, "second": meets}) == status
    assert said in capsys.readouterr().out.splitlines()
    assert harness.met  # the second has run, whatever became of the first
