"""A folder and a config mean what they mean to Triton, or the model is not ready and says why."""

import asyncio
import math
from unittest import mock

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import nnsched
from nnsched import Priority
from nnsched._serve.inference import config, layout, settings
from nnsched._serve.inference.classification import classified
from nnsched._serve.inference.exchange import RefusedError
from nnsched._serve.inference.recogniser import Recogniser
from tests.graphs import RELU, parse
from tests.inference.clients import write_model
from tests.inference.direct import Direct, request

THREE = parse("(float[3] x) => (float[3] y) { y = Relu(x) }")
GRID = parse("(float[N, M] x) => (float[N, M] y) { y = Neg(x) }")
MIXING = parse("(float[N, M] x) => (float[N, M] y) { mean = ReduceMean <axes = [0]> (x)  y = Sub(x, mean) }")
TOTAL = parse("(float[N, M] x) => (float[N, 1] y) { y = ReduceSum(x, axes) }", axes=np.int64([1]))
SCALAR = parse("(float x) => (float y) { y = Neg(x) }")
DEFAULTED = parse("(float[1] x, float[1] k) => (float[1] y) { y = Mul(x, k) }", k=np.float32([2]))
ZIPMAP = parse(
    """(float[N, 2] x) => (int64[N] label, seq(map(int64, float)) y) {
    label = ArgMax <axis = 1, keepdims = 0> (x)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }""",
    domains=', "ai.onnx.ml": 3',
)


def read(folder, text, versions=(1,)):
    for version in versions:
        write_model(folder, RELU, text, version)
    return config.read([folder], Recogniser({}))


def fields(message, prefix=""):
    for field in message.fields:
        yield (path := prefix + field.name)
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        if inner and path in settings.HONOURED:
            yield from fields(inner, f"{path}.")


def test_every_field_of_tritons_config_has_been_decided_once():
    decided = [*settings.HONOURED, *settings.IGNORED, *settings.LACKING]
    assert sorted(decided) == sorted(fields(model_config_pb2.ModelConfig.DESCRIPTOR))


def test_a_field_that_has_not_been_decided_is_refused(monkeypatch):
    given = text_format.Parse("response_cache { enable: true }", model_config_pb2.ModelConfig())
    assert settings.ignored_in(given) == ["response_cache"]
    monkeypatch.setattr(settings, "IGNORED", set())
    with pytest.raises(nnsched.UnsupportedError, match="sets response_cache"):
        settings.ignored_in(given)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("", [10]), ("latest { num_versions: 2 }", [9, 10]), ("all {}", [1, 9, 10]), ("specific { versions: [1] }", [1])],
)
def test_versions(tmp_path, policy, expected):
    assert list(read(tmp_path, f"version_policy {{ {policy} }}", [1, 9, 10, "011", "٢٠", "12.old"]).files) == expected


def test_which_entries_are_models(tmp_path):
    for name in "a", "__b", ".git", "__pycache__", "lost+found":
        (tmp_path / name).mkdir()
    (tmp_path / "c.ONNX").touch(), (tmp_path / "README.md").touch(), (tmp_path / "d.onnx").symlink_to("gone")
    assert list(layout.scan(tmp_path, Recogniser({})).models) == ["__b", "a", "c", "d"]


def test_an_onnx_file_beside_another_back_ends_is_not_served_for_it(tmp_path):
    write_model(tmp_path, RELU)
    (tmp_path / "1/model.onnx").rename(tmp_path / "1/inner.onnx")
    assert config.read([tmp_path], Recogniser({})).files[1].path.name == "inner.onnx"
    (tmp_path / "1/model.py").touch()
    with pytest.raises(nnsched.UnsupportedError, match="'python'"):
        config.read([tmp_path], Recogniser({}))


def test_parameters_are_compile_options_and_the_rest_is_named(tmp_path):
    given = {
        "devices": "a, b",
        "shapes": '{"x": [null]}',
        "reduced_precision": "True",
        "max_batch": "3",
        "threads": "2",
    }
    entries = "".join(
        f"parameters {{ key: '{key}' value {{ string_value: '{text}' }} }}\r\n" for key, text in given.items()
    )
    found = read(
        tmp_path, f"\ufeff# a comment\n{entries} model_warmup {{}} model_transaction_policy {{ decoupled: false }}"
    )
    assert found.options == {"devices": ["a", "b"], "shapes": {"x": [None]}, "reduced_precision": True, "max_batch": 3}
    assert found.ignored == ["model_warmup", "parameters.threads"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batch: 3", 'at 1:1 .*no field named "max_batch"'),
        ("default_model_filename: '../../other.onnx'", "outside the model's folder"),
        ("output { name: 'y' label_filename: '/etc/passwd' }", "outside the model's folder"),
        ("output { name: 'y' label_filename: 'absent.txt' }", "cannot read absent.txt"),
        ("version_policy { specific { versions: 4 } }", "asks for the versions"),
        ("name: 'other'", "name 'other', but its folder"),
        ("backend: 'python'", "backend 'python'"),
        ("platform: 'tensorrt_plan'", "platform 'tensorrt_plan'"),
        ("backend: 'onnxruntime' platform: 'tensorflow_lite'", "for the platform"),
        ("backend: 'tflite'", "no file that ends in .tflite"),
        ("ensemble_scheduling {}", "no ensembles"),
        ("input { name: 'x' allow_ragged_batch: true }", "input.allow_ragged_batch"),
        ("model_transaction_policy { decoupled: true }", "one response for each request"),
        ("max_batch_size: -1", "expected 0 or more"),
        ("""parameters { key: "pad" value { string_value: "{'x': 0}" } }""", "pad is .* expected JSON such as"),
        ("""parameters { key: "devices" value { string_value: "['a']" } }""", "devices is .* names with commas"),
        ("""parameters { key: "replicas" value { string_value: "two" } }""", "'two'; expected a number"),
        ("dynamic_batching { priority_levels: 2 default_priority_level: 3 }", "has 2 levels"),
    ],
)
def test_a_bad_config(tmp_path, text, message):
    with pytest.raises(nnsched.Error, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        (THREE, "input { name: 'x' data_type: TYPE_INT64 }", "TYPE_INT64, but it is TYPE_FP32"),
        (THREE, "input { name: 'x' dims: 5 }", r"shape \[5\], but it has \[3\]"),
        (THREE, "output { name: 'y' dims: -1 }", r"shape \[-1\], but it has \[3\]"),
        (THREE, "max_batch_size: 1", "no free first axis"),
        (THREE, "input { name: 'z' }", "the input 'z'; the model has"),
        (THREE, "input { name: 'x' } input { name: 'x' }", "twice"),
        (THREE, "input { name: 'x' optional: true }", "no default"),
        (THREE, "input { name: 'x' dims: [2, 2] reshape { shape: 3 } }", "reshapes"),
        (THREE, "input { name: 'x' dims: 0 }", "neither positive nor -1"),
        (THREE, "sequence_batching { state { input_name: 'x' output_name: 'y' dims: 2 } }", r"expected \(3,\)"),
        (THREE, "sequence_batching { control_input { name: 'x' control { fp32_false_true: [0, 1] } } }", r"has \[3\]"),
        (SCALAR, "sequence_batching { control_input { name: 'x' control {} } }", "two values"),
        (ZIPMAP, "", "'y' of m is no tensor.*zipmap=False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_config_that_contradicts_its_model(direct, model, text, message):
    direct.repository.phase = "serving"
    assert direct.repository.is_ready
    with pytest.raises(RefusedError, match=message):
        await direct.load(model, text)
    assert not direct.repository.is_ready


SQUEEZED = "dims: 1 reshape {}"


@pytest.mark.parametrize(
    ("model", "text", "inputs", "expected"),
    [
        (SCALAR, "", {"x": [3]}, {"y": [-3]}),
        (SCALAR, "", {"x": 3}, {"y": [-3]}),
        (SCALAR, f"input {{ name: 'x' {SQUEEZED} }} output {{ name: 'y' dims: [1, 1] }}", {"x": [3]}, {"y": [[-3]]}),
        (RELU, f"max_batch_size: 4 input {{ name: 'x' {SQUEEZED} }}", {"x": [[1], [-1]]}, {"y": [[1], [0]]}),
        (
            GRID,
            "input { name: 'x' dims: [-1, 1, -1] reshape { shape: [-1, -1] } }",
            {"x": [[[1, 2]]]},
            {"y": [[-1, -2]]},
        ),
        (DEFAULTED, "input { name: 'k' optional: true }", {"x": [3]}, {"y": [6]}),
        (DEFAULTED, "input { name: 'k' }", {"x": [3], "k": [5]}, {"y": [15]}),
        (parse("(optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }"), "", {}, {"y": [False]}),
        (parse("(optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }"), "", {"x": [1]}, {"y": [True]}),
        (ZIPMAP, "output { name: 'label' }", {"x": [[1, 2]]}, {"label": [1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_triton_takes(direct, model, text, inputs, expected):
    await direct.load(model, text)
    assert await direct.infer(inputs, sequence_id=7) == expected  # which means nothing to a model with no state


async def test_an_input_with_a_default_is_needed_unless_it_is_optional(direct):
    await direct.load(DEFAULTED, "input { name: 'k' }")
    with pytest.raises(RefusedError, match="lacks the input 'k'"):
        await direct.infer({"x": [3]})


async def test_priorities_and_the_queue_policy(direct):
    served = await direct.load(
        RELU,
        """dynamic_batching { priority_levels: 5
        default_queue_policy { default_timeout_microseconds: 2000000 }
        priority_queue_policy { key: 1 value { default_timeout_microseconds: 3000000 allow_timeout_override: true } }
        priority_queue_policy { key: 2 value {} }
        priority_queue_policy { key: 5 value { default_timeout_microseconds: 1 timeout_action: DELAY } } }""",
    )

    def terms(**parameters):
        (asked := request(**parameters)).received = 100.0
        found = served.terms(asked)
        return found.priority, found.start_by, found.deadline

    assert terms() == terms(priority=6) == terms(deadline_us=10**400) == (Priority.MEDIUM, 102, math.inf)
    assert terms(priority=4, timeout=1, deadline_us=5 * 10**6) == (Priority.MEDIUM, 102, 105)
    assert [terms(priority=1, timeout=each)[:2] for each in (0, 10**6)] == [(Priority.HIGH, 103), (Priority.HIGH, 101)]
    assert [terms(priority=each, timeout=1)[:2] for each in (2, 5)] == [
        (Priority.MEDIUM, math.inf),
        (Priority.LOW, math.inf),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", [["-1.000000:0"], ["-3.000000:1"]]), ("input { name: 'x' dims: [-1, -1] }", ["-1.000000:0"])],
)
async def test_classes_are_by_the_row_only_with_a_batch_axis(direct, text, expected):
    await direct.load(GRID, text)
    assert await direct.infer({"x": [[1, 2], [4, 3]]}, outputs={"y": {"classification": 1}}) == {"y": expected}


@pytest.mark.both_kinds
async def test_with_no_config_waiting_requests_are_batched_and_clients_see_no_other_difference(gated_runtime, tmp_path):
    runtime, gate = gated_runtime
    served = await (direct := Direct(runtime, tmp_path)).load(GRID, None)
    assert (served.config.max_batch_size, served.config.input[0].dims) == (0, [-1, -1])
    shapes = [(1, 2), *[(2, 3)] * 16, (17, 3), (0, 3), (1, 4)]
    arrays = [np.random.default_rng(seed).random(shape, "f") for seed, shape in enumerate(shapes)]
    before, answers = batched_in(runtime), asyncio.gather(*(direct.infer({"x": each}) for each in arrays))
    await asyncio.sleep(0)
    gate.open()
    assert await answers == [{"y": (-each).tolist()} for each in arrays]
    assert 2 <= batched_in(runtime) - before <= 16 and served.most_in_a_batch == 16
    await served.model.aclose()


def batched_in(runtime):
    return sum(each["batched_requests"] for each in runtime.stats()["devices"].values())


@pytest.mark.both_kinds
@pytest.mark.parametrize(("text", "said"), [(None, 0), ("max_batch_size: 4  dynamic_batching {}", 1)])
async def test_a_model_that_does_not_allow_batching_is_compiled_once(direct, text, said):
    with mock.patch.object(nnsched.Runtime, "compile", autospec=True, side_effect=nnsched.Runtime.compile) as compiles:
        served = await direct.load(MIXING, text)
    assert (compiles.call_count, served.most_in_a_batch, len(direct.repository._said)) == (1, 1, said)
    assert await direct.infer({"x": [[1, 2], [3, 4]]}) == {"y": [[-1, -1], [1, 1]]}


async def test_a_config_asks_for_padding_and_a_false_claim_is_refused(direct):
    text = """max_batch_size: 4  dynamic_batching {}  parameters { key: "pad" value { string_value: '{"x": %d}' } }"""
    assert (await direct.load(TOTAL, text % 0)).most_in_a_batch == 4
    answers = await asyncio.gather(*(direct.infer({"x": [[1] * size]}) for size in range(1, 9)))
    assert answers == [{"y": [[size]]} for size in range(1, 9)]
    with pytest.raises(RefusedError, match="pad"):
        await direct.load(TOTAL, text % 1, version=2)


def test_labels_end_only_at_newlines_and_integers_are_compared_exactly(tmp_path):
    (tmp_path / "labels").write_bytes("a\fA\r\n\r\nc\u2028C\n".encode())
    labels = read(tmp_path, "output { name: 'y' label_filename: 'labels' }").labels["y"]
    scores = np.uint64([2**63, 0, 2**63 + 1, 0])
    assert classified(scores, 9, labels, has_rows=False).tolist() == [
        *(f"{2**63 + 1}:2:c\u2028C", f"{2**63}:0:a\fA", "0:1", "0:3")
    ]


async def test_a_priority_among_the_parameters_is_no_number(direct):
    """To Triton 1 is the highest, and to `Priority` it is the middle one."""
    with pytest.raises(RefusedError, match="priority is '1'; expected one of .*'high'"):
        await direct.load(RELU, 'parameters { key: "priority" value { string_value: "1" } }')
