"""A hosted session beside a plain one, over all that the engine has. What a new release of it adds fails here."""

import inspect
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import OrtValue
from onnxruntime.capi import onnxruntime_pybind11_state as engine

import nnsched
import nnsched.ort
from tests.api.test_edges import SCALED
from tests.graphs import DOUBLE, X, parse
from tests.ort.models import FEED, FUSIBLE, GATHER, IMAGE, KINDS, outcome, plain, spelt

HOSTED, PLAIN = True, False
Level = onnxruntime.GraphOptimizationLevel
VALUES = {name: OrtValue.ortvalue_from_numpy(each) for name, each in FEED.items()}
WEIGHT = OrtValue.ortvalue_from_numpy(np.full(16, 2, "f"))


def public(kind):
    return [name for name in dir(kind) if not name.startswith("_")]


def run_async(session, feed=FEED):
    calls = queue.SimpleQueue()
    session.run_async(["z"], feed, lambda *given: calls.put(given), 7)
    return calls.get()


def with_a_vector(session):
    feeds, fetches = engine.OrtValueVector(), engine.OrtValueVector()
    for value in VALUES.values():
        feeds.push_back(value._get_c_value())
    cpu = engine.OrtDevice(engine.OrtDevice.cpu(), engine.OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(onnxruntime.RunOptions(), list(FEED), feeds, ["z"], fetches, [cpu])
    return fetches[0].numpy()


def bound(session):
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding


def with_no_arguments(name):
    return lambda session: getattr(session, name)()


# How to call each method, and whether the session is still hosted afterwards.
METHODS = {
    name: (with_no_arguments(name), HOSTED)
    for name in (
        *("disable_fallback", "enable_fallback", "end_profiling", "get_input_epdevices", "get_input_memory_infos"),
        *("get_inputs", "get_modelmeta", "get_output_memory_infos", "get_outputs", "get_overridable_initializers"),
        *("get_profiling_start_time_ns", "get_provider_graph_assignment_info", "get_provider_options"),
        *("get_providers", "get_session_options", "get_tuning_results"),
    )
} | {
    "create_ortvalue_from_shape_and_type": (
        lambda session: session.create_ortvalue_from_shape_and_type([2], np.float32, "cpu").shape(),
        HOSTED,
    ),
    "io_binding": (lambda session: type(session.io_binding()), HOSTED),
    "release_captured_graph": (with_no_arguments("release_captured_graph"), PLAIN),
    "run": (lambda session: session.run(None, FEED), HOSTED),
    "run_async": (lambda session: [run_async(session), run_async(session, FEED | {"i": np.int64([9])})], HOSTED),
    "run_with_iobinding": (lambda session: bound(session).get_outputs(), HOSTED),
    "run_with_ort_values": (lambda session: session.run_with_ort_values(["z", "y"], VALUES), HOSTED),
    "run_with_ortvaluevector": (with_a_vector, PLAIN),
    "set_ep_dynamic_options": (lambda session: session.set_ep_dynamic_options({"a": "b"}), PLAIN),
    "set_providers": (lambda session: session.set_providers(["CPUExecutionProvider"]), HOSTED),
    "set_tuning_results": (lambda session: session.set_tuning_results([]), PLAIN),
}


def two_threads():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # which `run_async` needs
    return options


@pytest.mark.parametrize("name", public(onnxruntime.InferenceSession))
def test_each_method_of_a_session(make, completed, name):
    call, stays_hosted = METHODS[name]
    ours, theirs = make(GATHER, two_threads()), plain(GATHER, two_threads())
    assert outcome(call, ours) == outcome(call, theirs)
    before = completed()
    assert spelt(ours.run(None, FEED)) == spelt(theirs.run(None, FEED))
    assert completed() - before == stays_hosted


def setting(name, value):
    return lambda options: setattr(options, name, value)


def calling(name, *arguments):
    return lambda options: getattr(options, name)(*arguments)


def entry(name, value="1"):
    return calling("add_session_config_entry", name, value)


def nothing(*_):
    return None


# Ways to use each option, and whether a session with it is hosted.
OPTIONS = {
    **{
        name: [(setting(name, value), HOSTED)]
        for name, value in {
            **dict.fromkeys(["enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"], False),
            "execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL,
            "execution_order": onnxruntime.ExecutionOrder.PRIORITY_BASED,
            **dict.fromkeys(["inter_op_num_threads", "intra_op_num_threads", "log_verbosity_level"], 1),
            "log_severity_level": 3,
            "logid": "mine",
            "profile_file_prefix": "mine",
            "use_deterministic_compute": True,
            "use_per_session_threads": True,
        }.items()
    },
    "graph_optimization_level": [
        (setting("graph_optimization_level", level), HOSTED) for level in Level.__members__.values()
    ],
    "enable_profiling": [(setting("enable_profiling", True), PLAIN)],
    "optimized_model_filepath": [(setting("optimized_model_filepath", "optimised.onnx"), PLAIN)],
    "add_session_config_entry": [
        (entry("session.intra_op.allow_spinning", "0"), HOSTED),
        (entry("session.disable_prepacking"), HOSTED),
        (entry("optimization.enable_gelu_approximation"), HOSTED),
        (entry("optimization.disable_specified_optimizers", "ConvBNFusion"), HOSTED),
        (entry("session.set_denormal_as_zero", "0"), PLAIN),
        (entry("some.later.entry"), PLAIN),
    ],
    "add_free_dimension_override_by_name": [(calling("add_free_dimension_override_by_name", "N", 2), HOSTED)],
    "add_free_dimension_override_by_denotation": [
        (calling("add_free_dimension_override_by_denotation", "DATA_BATCH", 2), HOSTED)
    ],
    "add_initializer": [(calling("add_initializer", "bias", WEIGHT), PLAIN)],
    "add_external_initializers": [(calling("add_external_initializers", [], []), PLAIN)],
    "add_external_initializers_from_files_in_memory": [
        (calling("add_external_initializers_from_files_in_memory", ["w"], [np.zeros(4, "B")], [4]), PLAIN)
    ],
    "add_provider": [(calling("add_provider", "CPUExecutionProvider", {}), PLAIN)],
    "add_provider_for_devices": [
        (lambda options: options.add_provider_for_devices(onnxruntime.get_ep_devices()[:1], {}), PLAIN)
    ],
    "set_provider_selection_policy": [
        (calling("set_provider_selection_policy", onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU), PLAIN)
    ],
    "set_provider_selection_policy_delegate": [
        (calling("set_provider_selection_policy_delegate", lambda devices, *_: devices[:1]), PLAIN)
    ],
    "set_load_cancellation_flag": [(calling("set_load_cancellation_flag", False), PLAIN)],
    "set_ep_context_data_read_func": [(calling("set_ep_context_data_read_func", nothing, 1), PLAIN)],
    "clear_ep_context_data_read_func": [(calling("clear_ep_context_data_read_func"), PLAIN)],
    "register_custom_ops_library": [],  # which has a test of its own
    "get_session_config_entry": [],
    "has_providers": [],
}


def seen(session):
    return spelt([session.get_inputs(), session.get_outputs(), session.get_providers(), session.run(None, IMAGE)])


@pytest.mark.parametrize("name", public(onnxruntime.SessionOptions))
def test_each_option_of_a_session(make, completed, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for change, is_hosted in OPTIONS[name]:
        change(ours := onnxruntime.SessionOptions())
        change(theirs := onnxruntime.SessionOptions())
        before = completed()
        assert seen(make(FUSIBLE, ours)) == seen(plain(FUSIBLE, theirs))
        assert completed() - before == is_hosted
        if not is_hosted:
            with pytest.raises(nnsched.UnsupportedError, match="cannot honour") as refused:
                make(FUSIBLE, ours, kind=nnsched.ort.InferenceSession)
            assert isinstance(refused.value, engine.Fail)


def test_the_argument_for_disabled_optimizers_replaces_the_entry(make):
    entry("optimization.disable_specified_optimizers", "ConvBNFusion")(options := onnxruntime.SessionOptions())
    disabled = {"disabled_optimizers": ["NchwcTransformer"]}
    assert seen(make(FUSIBLE, options, **disabled)) == seen(plain(FUSIBLE, options, **disabled))


def test_the_levels_do_round_in_different_ways():
    """Or the test above would show nothing."""
    results = set()
    for level in Level.ORT_DISABLE_ALL, Level.ORT_ENABLE_BASIC, Level.ORT_ENABLE_EXTENDED:
        (options := onnxruntime.SessionOptions()).graph_optimization_level = level
        results.add(plain(FUSIBLE, options).run(["z"], IMAGE)[0].tobytes())
    assert len(results) > 1


ARGUMENTS = {
    "providers": ({"providers": [("CPUExecutionProvider", {})]}, HOSTED),
    "provider_options": ({"providers": ["CPUExecutionProvider"], "provider_options": [{}]}, HOSTED),
    "disabled_optimizers": ({"disabled_optimizers": ["ConvBNFusion", "NchwcTransformer"]}, HOSTED),
    "enable_fallback": ({"enable_fallback": 0}, HOSTED),
    "read_config_from_model": ({"read_config_from_model": 1}, PLAIN),
}


def test_each_argument_of_a_session(make, completed):
    code = inspect.unwrap(onnxruntime.InferenceSession.__init__).__code__
    keywords = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier() and each.islower()}
    named = set(code.co_varnames[1 : code.co_argcount]) - {"path_or_bytes", "sess_options"}
    assert keywords | named <= ARGUMENTS.keys()
    for arguments, is_hosted in ARGUMENTS.values():
        before = completed()
        assert seen(make(FUSIBLE, **arguments)) == seen(plain(FUSIBLE, **arguments))
        assert completed() - before == is_hosted


RUN_OPTIONS = {
    "log_severity_level": [(setting("log_severity_level", 3), HOSTED)],
    "log_verbosity_level": [(setting("log_verbosity_level", 1), HOSTED)],
    "logid": [(setting("logid", "mine"), HOSTED)],
    "terminate": [(setting("terminate", False), HOSTED), (setting("terminate", True), PLAIN)],
    "only_execute_path_to_fetches": [(setting("only_execute_path_to_fetches", True), PLAIN)],
    "add_run_config_entry": [
        (calling("add_run_config_entry", "memory.enable_memory_arena_shrinkage", "cpu:0"), HOSTED),
        (calling("add_run_config_entry", "some.later.entry", "1"), PLAIN),
    ],
    "add_active_adapter": [(lambda options: options.add_active_adapter(ADAPTER), PLAIN)],
    "get_run_config_entry": [],
}
ADAPTER = onnxruntime.LoraAdapter()


@pytest.mark.parametrize("name", public(onnxruntime.RunOptions))
def test_each_option_of_a_run(make, completed, name):
    ours, theirs = make(GATHER), plain(GATHER)
    for change, is_hosted in RUN_OPTIONS[name]:
        change(options := onnxruntime.RunOptions())
        before = completed()
        assert outcome(ours.run, None, FEED, options) == outcome(theirs.run, None, FEED, options)
        assert completed() - before == is_hosted


def use_a_binding(session, binding):
    x, y, z = X["x"].copy(), np.zeros(2, "f"), OrtValue.ortvalue_from_shape_and_type([], np.float32)

    def run():
        return outcome(session.run_with_iobinding, binding, with_text=False)

    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("i", VALUES["i"])
    yield run()  # with no output
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x *= 2
    yield (
        binding.synchronize_inputs(),
        run(),
        binding.synchronize_outputs(),
        spelt([y, z, binding.copy_outputs_to_cpu()]),
    )
    for indices in [3], [9, 9]:  # too few for y; out of range
        binding.bind_cpu_input("i", np.int64(indices))
        yield run()
    yield outcome(binding.bind_cpu_input, "k", x)
    binding.bind_cpu_input("i", FEED["i"])
    binding.clear_binding_outputs()
    binding.bind_output("y")
    yield run(), len(binding.get_outputs_as_ortvaluevector()), spelt(kept := binding.get_outputs())
    binding.bind_cpu_input("x", x * 10)
    yield run(), spelt(kept)  # which the engine writes again
    binding.clear_binding_inputs()
    yield run()


def test_each_method_of_a_binding(make, completed):
    assert [name for name in public(onnxruntime.IOBinding) if name not in inspect.getsource(use_a_binding)] == []
    ours, theirs = make(GATHER), plain(GATHER)
    expected = list(use_a_binding(theirs, theirs.io_binding()))
    assert list(use_a_binding(ours, ours.io_binding())) == expected
    assert list(use_a_binding(ours, onnxruntime.IOBinding(ours))) == expected
    assert completed() >= 6


SCALAR = parse("(float[N] x, float k) => (float[N] y) { y = Mul(x, k) }")
TEXT = parse("(string[N] x, seq(float[N]) s) => (string[N] y, float[N] c) { y = Identity(x)  c = ConcatFromSequence<axis = 0>(s) }")  # fmt: skip  # noqa: E501
STALE = parse("(float[N] x) => (float[7, 7] y, float16[N] h) { y = Neg(x)  c = Cast<to = 10>(x)  h = Sqrt(c) }")
STALE.graph.output[0].type.tensor_type.ClearField("shape")
PAIR = [np.float32([1, 2]), np.float32([3])]
ODD_ARRAYS = X["x"][::-1], X["x"].astype(">f"), np.ma.masked_array(X["x"], True), np.float32([]), VALUES["x"], [1, 2]


@pytest.mark.parametrize(
    ("model", "calls"),
    [
        (GATHER, [(names, FEED) for names in (None, [], ("z",), ["z", "y", "z"], {"y": 1}.keys())]),
        (GATHER, [(["z"], FEED | {"x": each, "i": np.int64([])}) for each in ODD_ARRAYS]),
        (GATHER, [(None, FEED | {"unknown": None}), (None, {"x": [1, 2], "i": [0]})]),
        (KINDS, [(None, {"words": np.array(["é", ""]), "p": np.float32([[1, 2]])})]),
        (KINDS, [(["has"], {"words": ["a"], "p": [[1, 2]], "maybe": each}) for each in (PAIR[0], None)]),
        (SCALED, [(None, X), (None, X | {"k": np.float32([1, 2, 3, 4])}), (None, X), (None, X | {"k": None})]),
        (SCALAR, [(None, X | {"k": each}) for each in (np.float32([3]), np.array(3, "f"))]),
        (TEXT, [(None, {"x": np.array(each, object), "s": PAIR}) for each in ([np.str_("a")], [1, 2.5], [b"b"])]),
        (STALE, [(None, X)]),
    ],
)
def test_what_the_engine_takes_is_hosted(make, completed, model, calls):
    ours, theirs = make(model), plain(model)
    described = [
        spelt([each.get_inputs(), each.get_overridable_initializers(), each.get_outputs()]) for each in (ours, theirs)
    ]
    assert described[0] == described[1]
    for call in calls:
        assert spelt(ours.run(*call)) == spelt(theirs.run(*call))
    assert completed() == len(calls)


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_an_output_that_is_an_input_leaves_the_runtime_whole(make, completed, tmp_path, suffix):
    (options := onnxruntime.SessionOptions()).optimized_model_filepath = path = str(tmp_path / f"model.{suffix}")
    options.graph_optimization_level = Level.ORT_ENABLE_BASIC
    theirs = plain(parse("(float[N] x) => (float[N] y, float[N] x) { y = Neg(x) }"), options)
    assert spelt(make(path).run(None, X)) == spelt(theirs.run(None, X))
    assert make(GATHER).run(None, FEED) and completed() == 1


def test_names_may_come_from_a_generator(make, completed):
    assert spelt(make(GATHER).run((name for name in "zy"), FEED)) == spelt(plain(GATHER).run(["z", "y"], FEED))
    assert completed() == 1


def test_what_the_engine_refuses_gets_its_very_error(make):
    ours, theirs = make(GATHER), plain(GATHER)
    changes = {"k": X["x"]}, {"x": np.ones(2)}, {"x": np.ones((1, 2), "f")}, {"i": np.int64([9])}, {"x": None}, {"x": 1}
    calls = [(None, FEED | change) for change in changes] + [(["nope"], FEED), ("y", FEED), ([1], FEED), (None, X)]
    for call in [*calls, (None, FEED, "no options")]:
        expected = outcome(theirs.run, *call)
        assert issubclass(expected[0], Exception) and outcome(ours.run, *call) == expected


def test_values_that_only_the_engine_can_make(make):
    model = parse("(float[N] x) => (string[N] y) { y = Cast<to = 8>(x) }")

    def use(session):
        (binding := session.io_binding()).bind_cpu_input("x", X["x"])
        binding.bind_output("y")
        values = session.run_with_ort_values(None, {"x": VALUES["x"]})
        return values, session.run_with_iobinding(binding), binding.get_outputs()

    assert outcome(use, make(model)) == outcome(use, plain(model))


@pytest.mark.parametrize(
    "model",
    [3, "absent.onnx", b"junk", b"", parse("(float x) => (float y) { y = Nope(x) }"), DOUBLE],
    ids=["number", "absent", "junk", "empty", "no such operation", "custom"],
)
def test_a_model_that_cannot_be_loaded_gets_the_engines_error(make, model):
    assert outcome(make, model) == outcome(plain, model)


def test_a_model_is_run_as_it_was_written(make, completed):
    """With a later opset, a local function, a dead node and an initializer that is also an input."""
    model = onnx.ModelProto.FromString(FUSIBLE.SerializeToString())
    model.opset_import[0].version, model.ir_version = 21, 10
    model.graph.node.append(onnx.helper.make_node("Neg", ["c"], ["dead"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [16, 16, 3, 3]))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    model.functions.append(onnx.parser.parse_function('<domain: "local", opset_import: ["": 21]> Relu (a) => (b) { b = Relu(a) }'))  # fmt: skip  # noqa: E501
    model.graph.node[2].domain = "local"
    for level in Level.ORT_ENABLE_BASIC, Level.ORT_ENABLE_ALL:
        (options := onnxruntime.SessionOptions()).graph_optimization_level = level
        ours, theirs = make(model, options), plain(model, options)
        assert seen(ours) == seen(theirs)
        feed = IMAGE | {"w": np.ones((16, 16, 3, 3), "f")}
        assert spelt(ours.run(None, feed)) == spelt(theirs.run(None, feed))
    assert completed() == 4
