import gc
import math
import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# Or numpy's threads would spin for 0.1 s in each of the hundreds of programs that the tests start.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"

import hypothesis
import pytest

import nnsched
import real_models  # noqa: F401  (it settles where downloads go, before `own_cache` moves the cache folder)
from nnsched import Device, Gate
from nnsched._compiling import writer
from nnsched._supervision import spawner
from tests.graphs import RELU, X
from tests.serving import OwnServer

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Each goes to one process as a whole. At the end of a run, it would leave the others idle.
LONGEST_FIRST = "supervision/test_chaos.py", "devices/test_torch.py", "devices/test_conformance.py"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.partition("::")[0].endswith(LONGEST_FIRST))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A full collection over all that earlier modules have imported would take 0.3 s, which outlasts many timeouts."""
    gc.collect()
    gc.freeze()


# A write in the background adds files and processes, and moves its model to a new worker, in whichever test is running
# by then. So in this process the cache is written only for a compile that needs it, and as a runtime closes.
# And a runtime that lasts would import its engines again after each pause of a few seconds.
TIMERS = (writer, "_CHECKS_UNTIL_IDLE"), (writer, "_SECONDS_AT_MOST"), (spawner, "_SECONDS_A_PARENT_STAYS")
USUAL = {timer: getattr(*timer) for timer in TIMERS}
for timer in TIMERS:
    setattr(*timer, math.inf)


@pytest.fixture
def usual_timers(monkeypatch):
    for timer, seconds in USUAL.items():
        monkeypatch.setattr(*timer, seconds)


@pytest.fixture(autouse=True)
def no_write_left_for_the_next_test():
    yield
    writer._unwritten.clear()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def scripted_driver(tmp_path_factory):
    """Installs tests/scripted_driver.py as any other package would be."""
    folder = tmp_path_factory.mktemp("site")
    (info := folder / "scripted-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 0\nProvides-Extra: engineless\n")
    (info / "entry_points.txt").write_text(
        "[nnsched.drivers]\nscripted = tests.scripted_driver:ScriptedDriver\nengineless = no_such_engine:Driver\n"
        "spy = tests.spy_driver:SpyDriver\nsilent = tests.flawed_drivers:Silent\nflawed = tests.flawed_drivers:Flawed\n"
        "threaded = tests.threaded_driver:Threaded\ncard = tests.card_driver:CardDriver\n"
    )
    sys.path.append(str(folder))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_kinds"):
        metafunc.parametrize("kind_of_runtime", ["local", "connected"], indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def kind_of_runtime(request):
    """In a module that is marked `both_kinds`, each test runs again with a server behind every runtime."""
    with pytest.MonkeyPatch.context() as patch:
        if (kind := getattr(request, "param", "local")) == "connected":
            patch.setattr("nnsched._api.runtime.LocalConnection", OwnServer)
            # This server is never stopped. It can only be late, and then its verdict on a deadline is still wanted.
            patch.setattr("nnsched._connection.remote.executions._SECONDS_OF_SILENCE", math.inf)
            open_at_once = Gate.open

            def open_in_turn(gate):
                OwnServer.let_all_catch_up()  # or it could overtake requests that are still on their way
                open_at_once(gate)

            patch.setattr(Gate, "open", open_in_turn)
        yield kind


@pytest.fixture(autouse=True)
def only_where_it_holds(request, kind_of_runtime):
    if kind_of_runtime == "connected" and (marker := request.node.get_closest_marker("local_only")):
        pytest.skip(marker.args[0])


@pytest.fixture(scope="session")
async def lasting():
    """Gives a runtime that lasts for all the tests, and starts it the first time."""
    runtimes = {}

    async def get(key, devices):
        if key not in runtimes:
            runtimes[key] = await nnsched.Runtime(devices).start()
        return runtimes[key]

    yield get
    for each in runtimes.values():
        await each.aclose()


@pytest.fixture(scope="module")
async def runtime(lasting, kind_of_runtime):
    """Real engines only. With no placement, everything that it can run goes to `onnxruntime`."""
    devices = ["onnxruntime", Device("onnxruntime", name="second"), "openvino", "reference"]
    return await lasting(("real", kind_of_runtime), devices)


@pytest.fixture(scope="session")
def lasting_gate():
    return Gate()


@pytest.fixture(scope="module")
async def gated_runtime(lasting, kind_of_runtime, lasting_gate):
    devices = [Device("simulated", name="held", ops=["Relu"], hold=lasting_gate), "onnxruntime"]
    return await lasting(("gated", kind_of_runtime), devices), lasting_gate


@pytest.fixture
async def held(gated_runtime):
    """A runtime, its gate, and a Relu model whose jobs start on an idle device and wait there for the gate."""
    runtime, gate = gated_runtime
    model = await runtime.compile(RELU)
    gate.open()
    await model.run(X)
    gate.shut()
    yield runtime, gate, model
    await model.aclose()
