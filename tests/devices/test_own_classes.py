"""Drivers that are not installed: a class, or "module:Class"."""

import importlib.util
import subprocess
import sys
import threading

import pytest

import nnsched
from nnsched import Device, driver
from nnsched._api.device import configure
from nnsched._planning.setup import DeviceFacts, Setup
from tests.graphs import RELU, X
from tests.tally_driver import CONTENT, Tally

SOURCE = """
from nnsched import driver

def answer():
    return {answer}

class Step(driver.PreparedStep):
    def execute(self, inputs, outputs):
        return [inputs[0] * 0 + self.answer]

class AcmeDriver(driver.Driver):
    def describe(self):
        return driver.Description(version="1", type="accelerator", level=driver.Level.L3)

    def supported_operations(self, model):
        return [True] * len(model.operations)

    def prepare(self, model, options):
        step = Step()
        step.answer = answer()
        return step
"""
CACHING = """
import os
import acme_parts

class Caching(acme_parts.AcmeDriver):
    def cache_files_needed(self):
        return 1, 0

    def prepare_to_cache(self, model, options, files):
        os.write(files.model[0], bytes([acme_parts.answer()]))

    def prepare_from_cache(self, files, options):
        step = acme_parts.Step()
        step.answer = os.pread(files.model[0], 1, 0)[0]
        return step
"""


async def answer_of(runtime, name):
    model = await runtime.compile(RELU, devices=[name])
    return (await model.run(X))["y"].flat[0]


def loaded_from(path, name, monkeypatch):
    """As pytest loads a test's module with --import-mode=importlib."""
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


async def test_a_class_works_wherever_it_was_defined(tmp_path, monkeypatch):
    for number, name in enumerate(["hidden", "shadowed", "here"]):
        (tmp_path / f"acme_{name}.py").write_text(SOURCE.format(answer=number))
    hidden = loaded_from(tmp_path / "acme_hidden.py", "acme_nowhere.test_it", monkeypatch)
    shadowed = loaded_from(tmp_path / "acme_shadowed.py", "this", monkeypatch)  # a worker would import Python's own
    monkeypatch.chdir(tmp_path)

    class Local(hidden.AcmeDriver):
        def prepare(self, model, options):
            step = super().prepare(model, options)
            step.answer = seven
            return step

    seven = 7
    devices = [
        Device(hidden.AcmeDriver),
        Device("this:AcmeDriver", name="shadowed"),
        Device("acme_here:AcmeDriver", name="here"),
        Device(Local),
        "tests.scripted_driver:ScriptedDriver",
    ]
    async with nnsched.Runtime(devices, cache_dir=None) as runtime:
        assert list(runtime.devices) == ["acme", "shadowed", "here", "local", "scripted"]
        assert runtime.devices["acme"].driver == "acme_nowhere.test_it:AcmeDriver"
        assert [await answer_of(runtime, name) for name in ("acme", "shadowed", "here", "local")] == [0, 1, 2, 7]
    assert shadowed.answer() == 1
    assert "acme_here" not in sys.modules


def test_a_class_in_a_script_has_the_same_code_in_each_run_until_it_changes(tmp_path):
    ending = """
import hashlib, nnsched
from nnsched._api.device import configure
print(hashlib.sha256(configure(nnsched.Device(AcmeDriver))[0].code).hexdigest())
"""
    codes = []
    for answer in 1, 1, 2:
        (script := tmp_path / "script.py").write_text(SOURCE.format(answer=answer) + ending)
        codes.append(subprocess.run([sys.executable, script], capture_output=True, check=True).stdout)
    assert codes[0] == codes[1] != codes[2]


async def test_the_cache_does_not_outlast_a_module_that_the_driver_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "acme_caching.py").write_text(CACHING)

    async def run():
        async with nnsched.Runtime(["acme_caching:Caching"], cache_dir=tmp_path / "cache") as runtime:
            model = await runtime.compile(RELU)
            return (await model.run(X))["y"].flat[0], model.plan.steps[0].from_cache

    (tmp_path / "acme_parts.py").write_text(SOURCE.format(answer=1))
    assert [await run(), await run()] == [(1, False), (1, True)]
    (tmp_path / "acme_parts.py").write_text(SOURCE.format(answer=22))
    assert await run() == (22, False)


async def test_nor_does_what_an_earlier_class_recognised(tmp_path):
    class Choosy(Tally):
        @classmethod
        def recognise(cls, file):
            return None

    (path := tmp_path / "model.tally").write_bytes(CONTENT)
    path.with_suffix(".start").write_text("0\n")
    async with nnsched.Runtime([Device(Tally)], cache_dir=tmp_path / "cache") as runtime:
        await runtime.compile(path)
    async with nnsched.Runtime([Device(Choosy)], cache_dir=tmp_path / "cache") as runtime:
        with pytest.raises(nnsched.InvalidModelError):
            await runtime.compile(path)


def test_a_class_cannot_pass_for_the_home_engine():
    description = driver.Description(version="1")
    for name in "onnxruntime", "simulated":
        impostor = type(name, (driver.Driver,), {"describe": lambda self: description})
        config, _ = configure(Device(impostor))
        devices = {name: DeviceFacts(config, description, 1, [])}
        rest = {"pins": {}, "options": driver.PrepareOptions(), "batched": False, "token": None, "sample": []}
        assert config.name == name
        assert not Setup(devices=devices, format="onnx", **rest).is_exact(name)


class Lacking(driver.Driver):
    pass


class Whole(driver.Driver):
    def describe(self):
        return driver.Description(version="1")


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (dict, nnsched.InvalidRequestError, "<class 'dict'> is neither a driver's name nor a subclass"),
        (Whole(), nnsched.InvalidRequestError, "give its class"),
        (Lacking, nnsched.InvalidRequestError, "lacks describe"),
        (type("Locked", (Whole,), {"lock": threading.Lock()}), nnsched.InvalidRequestError, "cannot be sent.*lock"),
        ("my_driver.py:", nnsched.InvalidRequestError, "expected 'module:name'"),
        ("__main__:Missing", nnsched.InvalidRequestError, "cannot find '__main__:Missing'"),
        ("json:JSONDecoder", nnsched.InvalidRequestError, "'json:JSONDecoder' is neither"),
        ("no_such_module:Acme", nnsched.UnsupportedError, "cannot be imported.*No module named 'no_such_module'"),
    ],
)
async def test_what_is_no_driver_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        await nnsched.Runtime([Device(given)]).start()
