"""If and Loop, whole on a device and run by the runtime."""

import numpy as np
import pytest

import nnsched
import real_models
from nnsched import DeadlineMissedError, Device, ExecutionError, Level, UnsupportedError
from tests.api.test_real_models import silero_inputs
from tests.graphs import CUSTOM, assert_matches, layout, parse, plain_run, where
from tests.misses import verdict_on

pytestmark = pytest.mark.both_kinds

SPLIT = ["adder", "rest"]
REST = [
    *("Cast", "Concat", "Conv", "Equal", "Gather", "Identity", "LSTM", "Less", "MatMul", "Mul", "Neg", "Not", "Pad"),
    *("Pow", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Sqrt", "Squeeze", "Sub"),
    *("Transpose", "Unsqueeze", "SequenceInsert", "SequenceEmpty", "ConcatFromSequence", "ConstantOfShape"),
]
IF = """If(c) <then_branch = t() => (float[N] r) { a = Add(x, x)  r = Mul(a, w) },
               else_branch = e() => (float[N] r) { r = Neg(x) }>"""
BODY = "body = b(int64 i, bool go, float[N] v) => (bool on, float[N] u"
MODELS = {
    "if": f"(float[N] y) {{ y = {IF} }}",
    "between others": f"(float[N] y, float[N] p) {{ p = Relu(x)  q = {IF}  y = Add(p, q) }}",
    "branches that pass values on": """(float[N] y, float[N] z, float[2] k) { y, z, k = If(c) <
        then_branch = t() => (float[N] r, float[N] s, float[2] h) { r = Identity(x)  s = Add(x, x)  h = Identity(w) },
        else_branch = e() => (float[N] r, float[N] s, float[2] h) { r = Neg(x)  s = Identity(r)
                                                                    h = Constant<value = float[2] {5, 6}>() }> }""",
    "for": f'(float[N] y) {{ y = Loop(n, "", x) <{BODY}) {{ a = Add(v, x)  u = Mul(a, w)  on = Identity(go) }}> }}',
    "while, with rows": f"""(float[N] y, float[T, N] rows, int64[T] turns) {{
        y, rows, turns = Loop("", c, x) <{BODY}, float[N] row, int64 turn) {{
            u = Add(v, w)  row = Neg(u)  turn = Identity(i)  on = Less(i, n) }}> }}""",
    "growing, from a weight": f"""(float[M] y) {{ y = Loop(n, "", w) <{BODY}) {{
        a = Add(x, x)  u = Concat<axis = 0>(v, a)  on = Identity(go) }}> }}""",
    "nested": f"""(float[N] y) {{ y = Loop(n, "", x) <{BODY}) {{ on = Identity(go)  f = {IF}
        u = Loop(i, "", f) <body = inner(int64 j, bool g, float[N] k) => (bool h, float[N] l) {{
            l = Add(k, v)  h = Identity(g) }}> }}> }}""",
    "a sequence": """(float[M] y) { none = SequenceEmpty()  some = SequenceInsert(none, x)
        all = Loop(n, "", some) <body = b(int64 i, bool go, seq(float) s) => (bool on, seq(float) t) {
            a = Add(x, w)  t = SequenceInsert(s, a)  on = Identity(go) }>
        y = ConcatFromSequence<axis = 0>(all) }""",
}
ENDLESS = parse(
    f'(float[N] x, int64 n) => (float[N] y) {{ y = Loop(n, "", x) <{BODY}) {{ a = Add(v, v) u = Sub(a, v) on = Identity(go) }}> }}'  # noqa: E501
)


@pytest.fixture(scope="module")
async def simple():
    devices = [
        Device("simulated", name="adder", ops=["Add", "If", "Loop"]),
        Device("simulated", name="rest", ops=REST),
        Device("simulated", name="flat", level=Level.L3),
        Device("scripted", kind="other"),
        "onnxruntime",
        "reference",
    ]
    async with nnsched.Runtime(devices) as runtime:
        yield runtime


def build(name):
    return parse(f"(float[N] x, bool c, int64 n) => {MODELS[name]}", w=np.float32([0.5, 2]))


@pytest.mark.parametrize("devices", [SPLIT, ["flat", "reference"], ["onnxruntime"]], ids="+".join)
@pytest.mark.parametrize("name", MODELS)
async def test_results_match_onnx_runtime(simple, name, devices):
    model = await simple.compile(proto := build(name), devices=devices)
    assert any(step.subgraph for step in model.plan.steps) is (devices != ["onnxruntime"])
    cases = [{"x": np.float32([1, -3]), "c": np.array(c), "n": np.array(n)} for c in (True, False) for n in (0, 1, 4)]
    for inputs, execution in [(inputs, model.submit(inputs)) for inputs in cases]:
        result = await execution
        assert_matches(result, plain_run(proto, inputs))
        assert all(value.flags.writeable for value in result.values())
    await model.aclose()


async def test_the_plan_and_the_timing_show_each_body(simple):
    model = await simple.compile(build("nested"), devices=SPLIT)
    assert {(step.subgraph, step.device) for step in model.plan.steps} >= {
        ("Loop 0/body/If 1/then_branch", "adder"),
        ("Loop 0/body/If 1/then_branch", "rest"),
        ("Loop 0/body/Loop 2/body", "adder"),
    }
    assert "The runtime runs Loop 0, " in str(model.plan)
    assert all(earlier < number for number, step in enumerate(model.plan.steps) for earlier in step.after)
    await model.aclose()  # or a server would share it, and not look in the cache
    again = await simple.compile(build("nested"), devices=SPLIT)
    assert all(step.from_cache for step in again.plan.steps)
    assert where(await again.run({"x": [1, 2], "c": False, "n": 3})).count("adder") == 0 + 1 + 2


async def test_identical_branches_have_different_tokens(simple):
    branch = "{}_branch = b() => (float[2] r) {{ r = Neg(x) }}".format
    proto = parse(f"(float[2] x, bool c) => (float[2] y) {{ y = If(c) <{branch('then')}, {branch('else')}> }}")
    first, second = (await simple.compile(proto, devices=["flat"])).plan.steps
    assert first.cache_token != second.cache_token


async def test_a_result_of_no_turns_is_not_the_callers_array(simple):
    model, x, target = await simple.compile(build("for"), devices=SPLIT), simple.empty(2, "float64"), np.zeros(2, "f")
    x[:] = 1, 2
    result = await model.run({"x": x, "c": True, "n": 0})
    await model.run({"x": x, "c": True, "n": 1}, into={"y": target})
    x[:] = 0
    assert (result["y"].tolist(), result["y"].dtype, target.tolist()) == ([1, 2], np.float32, [1, 8])


async def test_a_custom_operation_inside_a_loop(simple):
    body = f"{BODY}) {{ a = com.example.Double(v)  u = Neg(a)  on = Identity(go) }}"
    proto = parse(f'(float[N] x, int64 n) => (float[N] y) {{ y = Loop(n, "", x) <{body}> }}', domains=CUSTOM)
    proto.graph.node[0].attribute[0].g.value_info.add(name="a").type.tensor_type.elem_type = 1
    model = await simple.compile(proto, devices=["scripted", "onnxruntime"])
    assert ("scripted", ["Double"]) in layout(model)
    assert (await model.run({"x": [1, 2], "n": 3}))["y"].tolist() == [-8, -16]
    with pytest.raises(UnsupportedError, match=r"inside Loop \(operation 0\), no device runs com.example.Double"):
        await simple.compile(proto, devices=["onnxruntime"])


@pytest.mark.parametrize("devices", [SPLIT, ["onnxruntime"], ["reference"]], ids="+".join)
async def test_loop_timeout_ends_a_runaway_loop(simple, devices):
    model = await simple.compile(ENDLESS, devices=devices)
    with pytest.raises(DeadlineMissedError, match="ran past its loop_timeout of 50.0 ms") as caught:
        await model.run({"x": [1], "n": 2**62}, loop_timeout=0.05)
    assert caught.value.phase == "running"
    assert (await model.run({"x": [1], "n": 3}, loop_timeout=60))["y"].tolist() == [1]
    for bad in -1, float("nan"), "1":
        with pytest.raises(nnsched.InvalidRequestError, match="loop_timeout is"):
            model.submit({"x": [1], "n": 3}, loop_timeout=bad)


async def test_a_runaway_loop_obeys_its_deadline_and_gives_way(simple):
    model = await simple.compile(ENDLESS, devices=SPLIT)
    runaway = model.submit({"x": [1], "n": 2**62}, priority=nnsched.Priority.LOW)
    assert (await model.run({"x": [2], "n": 5}))["y"].tolist() == [2]
    runaway.cancel()
    missed = await verdict_on(lambda: model.run({"x": [1], "n": 2**62}, timeout=0.05))
    assert "missed its deadline" in str(missed) or "would take" in str(missed)


async def test_a_condition_of_several_elements_is_the_requests_fault(simple):
    model = await simple.compile(parse(f"(float[N] x, bool[K] c) => {MODELS['if']}", w=np.float32(2)), devices=SPLIT)
    with pytest.raises(ExecutionError, match=r"the condition of If \(operation 0\) has shape \(2,\)"):
        await model.run({"x": [1], "c": [True, False]})


async def test_silero_on_a_device_without_control_flow(simple):
    path, inputs = real_models.silero_vad(), silero_inputs(np.random.default_rng(0))
    model = await simple.compile(path, devices=["flat"])
    assert max(step.subgraph.count("If") for step in model.plan.steps) > 1
    assert_matches(await model.run(inputs), plain_run(path, inputs))
