import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests import vendor_driver
from tests.graphs import RELU, parse

ORT = ["--device", "onnxruntime"]


@pytest.fixture
def cli(tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    onnx.save(parse("(float[N] a, float[2] b) => (float[2] file) { file = Add(a, b) }"), tmp_path / "add.onnx")
    np.save(tmp_path / "x.npy", [-1.0, 2.0])
    np.savez(tmp_path / "both.npz", a=[1.0], b=[10.0, 20.0])

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-P", "-m", "nnsched", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_devices(cli):
    devices = {device["name"]: device for device in json.loads(cli("devices", "--json").stdout)["devices"]}
    assert devices["onnxruntime"]["status"] == "available"
    assert ["reference", "cpu", "onnx", "L5", "available", onnx.__version__] in map(
        str.split, cli("devices").stdout.splitlines()
    )


def test_validate(cli, tmp_path):
    assert cli("validate", "relu.onnx").stdout.startswith("level L3; opsets: ai.onnx 14\n  L3 for shapes that are not")
    onnx.save(parse("(float x) => (float y) { y = Neg(z) }"), tmp_path / "bad.onnx")
    refused = cli("validate", "bad.onnx")
    assert refused.returncode == 1 and "nothing produces the value 'z'" in refused.stderr
    assert json.loads(cli("validate", "relu.onnx", "--json").stdout)["opsets"] == {"": 14}


def test_plan(cli):
    (step,) = json.loads(cli("plan", "relu.onnx", "--json", *ORT).stdout)["plan"]["steps"]
    assert (step["device"], step["operations"][0]["type"]) == ("onnxruntime", "Relu")
    assert "1 (Relu)" in cli("plan", "relu.onnx", *ORT).stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["relu.onnx", "--input", "x.npy"], {"y": [0, 2]}),
        (["add.onnx", "--input", "both.npz"], {"file": [11, 21]}),
        (["add.onnx", "--input", "a=x.npy", "--input", "b=x.npy"], {"file": [-2, 4]}),
    ],
)
def test_run_from_files(cli, tmp_path, arguments, expected):
    finished = cli("run", *arguments, "--output", "out.npz", *ORT)
    assert "step 0 on onnxruntime" in finished.stdout
    with np.load(tmp_path / "out.npz") as outputs:
        assert {name: array.tolist() for name, array in outputs.items()} == expected


def test_run_on_random_inputs(cli):
    report = json.loads(cli("run", "relu.onnx", "--shape", "x=7", "--json", *ORT).stdout)
    assert report["outputs"] == {"y": {"dtype": "float32", "shape": [7]}}
    assert report["timing"]["total"] >= report["timing"]["on_device"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "missing.onnx: cannot read it"),
        (["relu.onnx"], "as in --shape x=1"),
        (["relu.onnx", "--shape", "x=big"], "expected NAME=1x3x320x320"),
        (["relu.onnx", "--input", "relu.onnx"], "not a whole .npy or .npz file"),
        (["add.onnx", "--input", "x.npy"], "--input NAME=x.npy"),
        (["relu.onnx", "--input", "x.npy", "--output", "no/out.npz"], "cannot write no/out.npz"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, message):
    finished = cli("run", *arguments, *ORT)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert message in line


@pytest.mark.parametrize("steering", ["\x1b[2J", "\x9b2J", "\r", "\u202e"])
def test_no_name_from_a_file_steers_the_terminal(tmp_path, steering):
    proto = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = proto.graph.node[0].name = f"y{steering}"
    onnx.save(proto, tmp_path / (good := f"m{steering}.onnx"))
    proto.graph.node[0].op_type, proto.graph.node[0].domain = f"Op{steering}", f"d{steering}"
    proto.opset_import.add(domain=f"d{steering}", version=1)
    onnx.save(proto, tmp_path / "odd.onnx")
    stream = f"[[streams]]\nname = {json.dumps('s' + steering)}\nmodel = {json.dumps(good)}\nmax_miss_rate = 0\n"
    (tmp_path / "load.toml").write_text(f'duration = 0.1\n{stream}arrivals = {{ kind = "periodic", rate = 20 }}')
    commands = [["run", good], ["run", good, "--timeout", "0"], ["run", good, "--json"], ["load", "load.toml"]]
    commands += [["validate", "odd.onnx"], ["plan", "odd.onnx"], ["validate", f"absent{steering}"]]
    for command in commands if steering == "\x1b[2J" else commands[2::2]:
        done = subprocess.run([sys.executable, "-m", "nnsched", *command], cwd=tmp_path, capture_output=True)
        shown = (done.stdout + done.stderr).decode()
        assert steering not in shown and "\\" in shown and "Traceback" not in shown, shown


VENDOR = ["--device", "acme:Vendor"]
FUNCTIONS = """
import nnsched

numbers = {"x": ("float32", (None,))}
double = nnsched.Function(lambda x: {"x": 2 * x}, inputs=numbers, outputs=numbers)
"""


def test_a_vendors_file_with_a_driver_that_is_in_this_folder(cli, tmp_path):
    shutil.copy(vendor_driver.__file__, tmp_path / "acme.py")
    vendor_driver.save(tmp_path / "m:1.any", 3)
    assert "scale, script" in cli("devices", *VENDOR).stdout
    assert "it is a scaler" in cli("validate", "m:1.any", *VENDOR).stdout
    (step,) = json.loads(cli("plan", "m:1.any", "--shape", "2", "--json", *VENDOR).stdout)["plan"]["steps"]
    assert (step["device"], step["operations"][0]["type"]) == ("vendor", "scale")
    device = json.dumps({"driver": "acme:Vendor", "name": "npu", "type": "accelerator"})
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    assert "step 0 on npu" in cli("run", "m:1.any", "--input", "x.npy", "--output", "y.npz", "--device", device).stdout
    with np.load(tmp_path / "y.npz") as outputs:
        assert outputs["y"].tolist() == [3, 6]


def test_a_function_by_its_name(cli, tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    finished = cli("run", "mine:double", "--input", "x.npy", "--output", "y.npz", "--device", "python")
    assert "step 0 on python" in finished.stdout, finished.stderr
    with np.load(tmp_path / "y.npz") as outputs:
        assert outputs["x"].tolist() == [-2, 4]
    (line,) = cli("run", "mine:triple").stderr.splitlines()
    assert "mine:triple is no file, and cannot be imported: AttributeError" in line


def test_an_error_goes_by_its_public_name(cli, tmp_path):
    assert cli("status", "--socket", str(tmp_path / "none")).stderr.startswith("ClosedError: no server listens")
