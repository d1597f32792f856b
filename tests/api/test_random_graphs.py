"""Random graphs, on random sets of devices with random support, against the uncut model."""

import random

import numpy as np
import pytest

import nnsched
from nnsched import Device
from tests.graphs import assert_matches, parse, plain_run, plain_session, where

UNARY = ["Relu", "Neg", "Tanh", "Sigmoid", "Abs", "Identity", "Softmax"]
BINARY = ["Add", "Sub", "Max", "Mul"]
TYPES = [*UNARY, *BINARY, "MatMul", "Shape", "Reshape", "Split", "Concat", "If"]
SUPPORT = {f"sim{number}": random.Random(number).sample(TYPES, 4 + 2 * number) for number in range(4)}


@pytest.fixture(scope="module")
async def many_devices():
    simulated = [Device("simulated", name=name, ops=ops) for name, ops in SUPPORT.items()]
    async with nnsched.Runtime([*simulated, "onnxruntime", "openvino", "reference"]) as runtime:
        yield runtime


def random_model(pick):
    values, lines = ["x", "z"], []
    for index in range(pick.randint(1, 25)):
        v, (a, b), w = f"v{index}", pick.choices(values[-6:], k=2), pick.choice(["w0", "w1"])
        branch = "{}_branch = {}() => (float[N, 32] r) {{ r = {} }}".format
        forms = [
            f"{v} = {pick.choice(UNARY)}({a})",
            f"{v} = {pick.choice(BINARY)}({a}, {b})",
            f"{v} = {pick.choice(BINARY)}({a}, bias)",
            f"{v} = MatMul({a}, {w})",
            f"{v}w = Neg({w})  {v} = MatMul({a}, {v}w)",
            f"{v}s = Shape({b})  {v} = Reshape({a}, {v}s)",
            f"{v}l, {v}r = Split<axis = 1>({a})  {v} = Concat<axis = 1>({v}r, {v}l)",
            f"{v} = If(flag) <{branch('then', 't', f'Neg({a})')}, {branch('else', 'e', f'MatMul({b}, {w})')}>",
        ]
        lines.append(pick.choices(forms, [4, 5, 1, 2, 1, 1, 1, 1])[0])
        values.append(v)
    outputs = ", ".join(f"float[N, 32] {name}" for name in dict.fromkeys([values[-1], *pick.choices(values, k=3)]))
    weights = np.random.default_rng(0).standard_normal((3, 32, 32), np.float32) / 6
    text = f"(float[N, 32] x, float[N, 32] z, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    return parse(text, w0=weights[0], w1=weights[1], bias=weights[2, 0])


@pytest.mark.parametrize("seed", range(80))
async def test_a_random_plan_matches_the_uncut_model(many_devices, seed):
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    proto = random_model(pick)
    complete = pick.sample(["onnxruntime", "openvino", "reference"], pick.randint(1, 3))
    devices = pick.sample(sorted(SUPPORT), pick.randint(0, 4)) + complete
    pins = {index: pick.choice(complete) for index in range(len(proto.graph.node)) if pick.random() < seed % 3 / 3}
    model = await many_devices.compile(proto, devices=devices, placement=lambda op: pins.get(op.index))

    for step in model.plan.steps:
        assert step.device in devices
        for operation in step.operations:
            assert operation.type in SUPPORT.get(step.device, TYPES)
            assert step.subgraph or pins.get(operation.index, step.device) == step.device
    session, requests = plain_session(proto), []
    for rows in 3, 3, 3, 600, 1:
        x, z = numbers.standard_normal((2, rows, 32), np.float32)
        requests.append({"x": x, "z": z, "flag": np.array(pick.random() < 0.5)})
    for inputs, execution in [(inputs, model.submit(inputs)) for inputs in requests]:
        result = await execution
        assert_matches(result, plain_run(session, inputs))
        untaken = "else_branch" if inputs["flag"] else "then_branch"
        assert where(result) == [step.device for step in model.plan.steps if not step.subgraph.endswith(untaken)]
    await model.aclose()
