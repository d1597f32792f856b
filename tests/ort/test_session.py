"""The life of a hosted session."""

import concurrent.futures
import copy
import gc
import os
import pickle
import queue
import threading
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as engine

import nnsched
import nnsched.ort
from nnsched import _notice
from nnsched._ort import hooks
from tests.graphs import RELU, RELU_OF_X, X, parse
from tests.ort.models import ENDLESS, FEED, FUSIBLE, GATHER, IMAGE, plain, spelt


def test_results_are_ordinary_and_any_thread_may_run_it_and_it_is_freed(blocking):
    with nnsched.ort.patched(blocking, name="freed"):
        session = plain(parse("(float[N] x) => (float[N] y) { y = Abs(x) }"))
    assert type(session) is onnxruntime.InferenceSession and vars(session).keys() == vars(plain(RELU)).keys()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n, run=session.run: run(None, {"x": [-n]})[0], range(100)))
    assert [each.item() for each in results] == list(range(100))
    assert all(each.flags.owndata and each.flags.writeable for each in results)
    assert blocking.stats()["models"]["freed"]["completed"] == 100
    del session
    assert "freed" not in blocking.stats()["models"]


def test_the_engines_own_copy_of_the_model_is_freed(make, monkeypatch):
    made, create = [], hooks._create

    def noting(session, *arguments):
        create(session, *arguments)
        made.append(weakref.ref(session._sess))

    monkeypatch.setattr(hooks, "_create", noting)
    gc.disable()
    try:
        session = make(GATHER)
        assert [each() for each in made] == [None] and session.run(["z"], FEED) == [2]
    finally:
        gc.enable()


def test_terminate(make, blocking):
    session, options = make(ENDLESS), onnxruntime.RunOptions()

    def terminate_once_it_runs():
        while not blocking.stats()["requests"]["active"]:
            pass
        options.terminate = True

    threading.Thread(target=terminate_once_it_runs).start()
    with pytest.raises(engine.Fail, match="terminate flag"):
        session.run(None, {"x": np.array(1, "f")}, options)


class ByPath(onnxruntime.InferenceSession):
    """As face-analysis libraries have it, with names that a stand-in might also use."""

    def __init__(self, path):
        super().__init__(path)
        self._inputs = self._run = self.path = path

    def __reduce__(self):
        return ByPath, (self.path,)

    def __eq__(self, other):
        return self.path == other.path

    def run(self, x):
        return super().run(None, {"x": x})[0].tolist()


def test_a_librarys_own_subclass(blocking, completed, tmp_path):
    onnx.save(RELU, path := tmp_path / "relu.onnx")
    with nnsched.ort.patched(blocking):
        session = pickle.loads(pickle.dumps(ByPath(path)))
        with pytest.raises(TypeError, match="cannot pickle"):
            copy.deepcopy(plain(RELU))
    assert (type(session), session._model_path, session.run(X["x"]), completed()) == (ByPath, str(path), RELU_OF_X, 1)


def overwrite(path):
    path.write_bytes(bytes(len(path.read_bytes())))


def replace(path):
    onnx.save(RELU, other := path.with_name("other"))
    os.replace(other, path)


@pytest.mark.parametrize("spoil", [overwrite, replace, os.remove])
@pytest.mark.parametrize("victim", ["model.onnx", "deep/weights"])
def test_it_keeps_the_model_that_it_opened(tmp_path, blocking, spoil, victim):
    (tmp_path / "deep").mkdir()
    onnx.save(copy.deepcopy(FUSIBLE), tmp_path / "model.onnx", save_as_external_data=True, location="deep/weights")
    with nnsched.ort.patched(blocking):
        session = plain(tmp_path / "model.onnx")
    spoil(tmp_path / victim)
    (only_plain := onnxruntime.RunOptions()).only_execute_path_to_fetches = True
    for options in None, only_plain:
        assert spelt(session.run(None, IMAGE, options)) == spelt(plain(FUSIBLE).run(None, IMAGE))


def test_it_outlives_its_runtime():
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime, nnsched.ort.patched(runtime):
        session = plain(GATHER)
        (binding := session.io_binding()).bind_output("z")
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == session.run(["z"], FEED) == [2]


def test_random_operations_are_hosted_unless_they_have_a_seed(make, completed, monkeypatch, caplog):
    def draws(session):
        return spelt([session.run(None, X) for _ in range(2)])

    free, seeded = (
        parse(f"(float[N] x) => (float[N] y) {{ y = RandomUniformLike{a}(x) }}") for a in ("", "<seed = 1.0>")
    )
    monkeypatch.setattr("nnsched._ort.options.is_seeded", False)
    assert draws(early := make(free)) and completed() == 2
    assert draws(make(seeded)) == draws(plain(seeded))
    onnxruntime.set_seed(5)
    assert draws(make(free)) == draws(plain(free)) == draws(early) and completed() == 2
    assert ["have a seed" in caplog.messages[0], "set_seed" in caplog.messages[1]] == [True, True]


def test_options_from_before_nnsched_was_imported_keep_it_plain(make, completed):
    options = onnxruntime.SessionOptions.__new__(onnxruntime.SessionOptions)
    onnxruntime.SessionOptions.__init__.__wrapped__(options)
    session = make(RELU, options)
    assert (session.run(None, X)[0].tolist(), completed()) == (RELU_OF_X, 0)
    assert session.get_session_options().get_session_config_entry("session.force_spinning_stop") == "1"
    assert make(RELU, make(RELU).get_session_options()).run(None, X) and completed() == 1


def test_custom_operations_are_hosted_by_a_device_that_has_their_library(make, completed):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = parse(
        "(string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }", domains=', "ai.onnx.contrib": 1'
    )
    (options := onnxruntime.SessionOptions()).register_custom_ops_library(library)
    feed = {"x": np.array(["a"])}
    assert (make(model, options).run(None, feed), completed()) == (["A"], 0)
    with nnsched.BlockingRuntime([nnsched.Device("onnxruntime", custom_ops=library)]) as runtime:
        with nnsched.ort.patched(runtime):
            session = plain(model, options)
        assert (session.run(None, feed), runtime.stats()["requests"]["completed"]) == (["A"], 1)
    assert session.run(None, feed) == ["A"]


def test_another_release_of_the_engine_keeps_it_plain(make, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.0.0")
    with pytest.raises(nnsched.UnsupportedError, match="has ONNX Runtime 1.0.0"):
        make(RELU, kind=nnsched.ort.InferenceSession)


def test_a_variable_that_the_workers_lack_keeps_it_plain(make, monkeypatch):
    make(RELU)
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "1")
    with pytest.raises(nnsched.UnsupportedError, match="ORT_DISABLE_FLASH_ATTENTION"):
        make(RELU, kind=nnsched.ort.InferenceSession)


def test_it_may_be_run_on_the_runtimes_thread_and_inside_another_run(make, blocking, monkeypatch):
    """As a finalizer or a signal handler may do."""
    session, inner, start = make(GATHER), [], blocking._portal._loop.call_soon_threadsafe
    assert blocking._portal.call(session.run, ["z"], FEED) == [2]
    caller = threading.current_thread()

    def interrupted(*arguments):
        # The runtime's helper threads make this call too, whenever their work ends.
        if threading.current_thread() is caller and not inner:
            inner.extend(session.run(["z"], FEED))
        return start(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(blocking._portal._loop, "call_soon_threadsafe", interrupted)
        assert session.run(["z"], FEED) == inner == [2]


def test_the_programs_own_exception_is_not_taken_for_a_failure_to_host(make, blocking, monkeypatch):
    def alarm(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(blocking, "compile", alarm)
    with pytest.raises(TimeoutError):
        make(RELU)


def test_run_async_keeps_the_order_of_its_one_thread(make):
    class Options(onnxruntime.SessionOptions):
        __hash__ = None

    (options := Options()).intra_op_num_threads = 2
    session, order = make(RELU, options), queue.SimpleQueue()
    for number in range(50):
        session.run_async(None, X, lambda _, data, __: order.put(data), number)
    assert [order.get() for _ in range(50)] == list(range(50))


def test_a_long_list_of_sizes_stays_where_the_engine_can_read_it(make, completed):
    names = ", ".join(f"p{number}" for number in range(200))
    model = parse(f"(float[200] x) => (float[1] p7) {{ {names} = Split(x, sizes) }}", sizes=np.ones(200, np.int64))
    assert (make(model).run(None, {"x": np.arange(200, dtype="f")}), completed()) == ([7], 1)


def test_other_options_of_a_compile_hold(blocking, completed):
    model = parse("(float[2] x) => (float[N] y, float[N] z) { y = Neg(x)  z = Abs(x) }")
    with nnsched.ort.patched(blocking, outputs=["z"], shapes={"x": [None]}):
        session = plain(model)
    assert (session.get_inputs()[0].shape, [each.name for each in session.get_outputs()]) == ([None], ["z"])
    assert (session.run(None, {"x": [-1, 2, -3]})[0].tolist(), completed()) == ([1, 2, 3], 1)


def test_defaults_give_a_librarys_runs_a_deadline(make):
    session = make(ENDLESS)
    with nnsched.defaults(timeout=0.05, label="p3"), pytest.raises(nnsched.DeadlineMissedError, match="p3") as missed:
        session.run(None, {"x": np.array(1, "f")})
    assert isinstance(missed.value, engine.Fail) and missed.value.timing.total > 0


def test_mistakes_in_patched(blocking):
    for options, message in ({"priorty": 1}, "'priorty' is no option"), ({"runtime": nnsched.Runtime()}, "Blocking"):
        with pytest.raises(nnsched.InvalidRequestError, match=message), nnsched.ort.patched(**options):
            pass
    with nnsched.ort.patched(blocking, devices=["absent"]), pytest.raises(engine.InvalidArgument, match="absent"):
        plain(RELU)


def test_a_session_that_is_hosted_again_during_a_plain_run_is_not_listed_as_plain(make, tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(_notice, "send", lambda _, fields: notices.append(fields) or True)
    onnx.save(RELU, tmp_path / "rejoined.onnx")
    session = make(tmp_path / "rejoined.onnx")
    runner, options = session._sess._runner, onnxruntime.RunOptions()
    options.only_execute_path_to_fetches = True  # which only a plain session can do

    def is_listed_after_a_run():
        assert session.run(None, X, options)[0].tolist() == RELU_OF_X
        return "rejoined.onnx" in str(notices[-1])

    def plain_and_then_rejoined(load=runner.plain):
        loaded = load()
        runner.free_plain()
        return loaded

    assert is_listed_after_a_run()
    monkeypatch.setattr(runner, "plain", plain_and_then_rejoined)
    assert not is_listed_after_a_run()
