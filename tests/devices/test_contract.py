"""A driver is told only what its level allows, and is held to what it returns."""

import numpy as np
import pytest

import nnsched
from nnsched import Device, DeviceLostError, Level, Preference, Priority, driver
from nnsched._children import contract
from tests.graphs import DOUBLE, RELU, X, layout, parse, where

BREACHES = {
    "wrong type": "returned float64 for 'y'; expected float32",
    "wrong shape": r"returned the shape \(2,\) for 'y'; expected \(4,\)",
    "wrong count": "returned 2 outputs; expected 1",
    "nothing": "returned a NoneType; expected a list of 1 outputs",
    "wrong timing": "reported a timing of 3600.0",
}
ACTS = [*BREACHES, "too few answers", "crash when asked", "fast for integers", "fast if reduced", "double"]
ACTS += ["claim everything"]


@pytest.fixture(scope="module")
async def scripted():
    devices = [Device("scripted", name=act, act=act, kind="other") for act in ACTS]
    devices += [Device("scripted", name=f"L{n}", act="tell options", kind="other", level=n) for n in (1, 2, 4)]
    async with nnsched.Runtime([*devices, "onnxruntime"], cache_dir=None) as runtime:
        yield runtime


@pytest.mark.parametrize("act", BREACHES)
async def test_a_bad_result_names_the_device_and_is_not_used(scripted, act):
    alone = await scripted.compile(DOUBLE, devices=[act])
    with pytest.raises(DeviceLostError, match=f"'{act}': its driver {BREACHES[act]}"):
        await alone.run(X)
    result = await (await scripted.compile(DOUBLE, devices=[act, "double"], placement=lambda op: act)).run(X)
    assert (result["y"].tolist(), where(result)) == ([-2, 4, -6, 8], ["double"])
    assert result.timing.steps[0].hardware == 1e-6


@pytest.mark.parametrize(
    ("act", "message"),
    [("too few answers", "returned 0 answers on support; expected 1"), ("crash when asked", "helper process died")],
)
async def test_a_device_that_cannot_say_what_it_supports_is_named_and_passed_over(scripted, act, message):
    with pytest.raises(DeviceLostError, match=f"'{act}'.*{message}"):
        await scripted.compile(RELU, devices=[act])
    model = await scripted.compile(RELU, devices=[act, "onnxruntime"])
    assert layout(model) == [("onnxruntime", ["Relu"])]
    assert message in str(model.plan)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        ("bad time", "time and power must be positive"),
        ("bad type name", "capabilities for 'half precision'"),
        ("bad extension", "the extension 'com example'"),
        ("bad level", "level"),
        ("bad version", "version"),
    ],
)
async def test_a_bad_description(act, message):
    with pytest.raises(DeviceLostError, match=f"device 'odd' cannot start: its driver .*{message}"):
        await nnsched.Runtime([Device("scripted", name="odd", act=act)]).start()


def own(name="acme", title="an Acme file", **rest):
    return driver.WholeFormat(name=name, title=title, **rest)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"formats": (own(name),)}, "one of nnsched's") for name in ("onnx", "TFLite", "ort", "python")),
        *(({"formats": (own(name),)}, "expected a word") for name in ("", "two words", "../up")),
        ({"formats": (own(), own(runs_code=False))}, "once"),
        ({"formats": (own(title=" "),)}, "a title"),
        *(({"formats": (own(companions=(each,)),)}, "suffixes") for each in ("bin", "", ".", "./../key", ".a/b")),
        ({"formats": (own(companions=(".bin", ".bin")),)}, "once each"),
        ({"formats": (own(companions=".bin"),)}, "bad description"),
        ({"formats": ("acme",)}, "bad description"),
        *(({"tolerance": each}, "the tolerance") for each in (0, -0.1, 1, float("nan"))),
    ],
)
def test_bad_formats_and_tolerances(fields, message):
    good = driver.Description(version="1", formats=("onnx", driver.FUNCTION, own(companions=(".bin",))), tolerance=0.1)
    assert contract.description(good) == good
    with pytest.raises(DeviceLostError, match=message):
        contract.description(driver.Description(version="1", **fields))


async def test_a_device_with_a_tolerance_gets_work_only_from_those_who_accept_it():
    fixed, large = parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), {"x": np.float32([1e5, 1, 2, 3])}
    async with nnsched.Runtime(["onnxruntime", "tests.flawed_drivers:Half"], cache_dir=None) as runtime:
        options = {"sample": X, "preference": Preference.LOW_POWER}  # on that sample it agrees to the last bit
        result = await (await runtime.compile(fixed, **options)).run(large)
        assert (where(result), result["y"][0]) == (["onnxruntime"], 1e5)
        assert layout(await runtime.compile(fixed, reduced_precision=True, **options)) == [("half", ["Relu"])]
        assert (await runtime.compile(fixed, devices=["half"])).plan.steps[0].inexact


@pytest.mark.parametrize(("level", "told"), [(Level.L1, [0, 0, 0, 0]), (Level.L2, [1, 1, 0, 0]), (Level.L4, [1] * 4)])
async def test_options_reach_a_driver_from_their_level(scripted, level, told):
    options = {"preference": Preference.LOW_POWER, "reduced_precision": True, "priority": Priority.HIGH, "timeout": 60}
    model = await scripted.compile(
        parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), devices=[level.name], **options
    )
    assert (await model.run(X))["y"].tolist() == told


async def test_declared_figures_go_by_type_and_precision(scripted):
    proto = parse("(float[4] x, int32[4] n) => (float[4] y, int32[4] m) { y = Neg(x)  m = Add(n, k) }", k=np.int32(1))
    model = await scripted.compile(proto, devices=["claim everything", "fast for integers"])
    assert layout(model) == [("claim everything", ["Neg"]), ("fast for integers", ["Add"])]
    for reduced, device in (False, "claim everything"), (True, "fast if reduced"):
        model = await scripted.compile(RELU, devices=["claim everything", "fast if reduced"], reduced_precision=reduced)
        assert layout(model) == [(device, ["Relu"])]
