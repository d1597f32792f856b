"""A server runs code only where its owner allows."""

import sys

import httpx
import numpy as np
import openvino
import openvino.opset13 as operations
import pytest

import nnsched
from nnsched import UnsupportedError
from nnsched._api import arguments
from nnsched._graph import LoadOptions
from nnsched._options import BatchIfAllowed
from nnsched.driver import FUNCTION, WholeFormat
from servers import inference_server
from tests.vendor_driver import SCRIPT, save

DEVICES = ["tests.vendor_driver:Vendor", "openvino", "python"]
NUMBERS = {"x": ("float32", (None,))}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no --allow-code, and its owner's folder has a model that runs code."""
    folder = tmp_path_factory.mktemp("models")
    save(folder / "script.any", format=SCRIPT)
    (folder / "README.md").write_text("# Our models")
    x = operations.parameter([2], openvino.Type.f32, name="x")
    (y := operations.relu(x)).output(0).set_names({"y"})
    (folder / "ir/1").mkdir(parents=True)
    openvino.save_model(openvino.Model([y], [x]), folder / "ir/1/model.xml")
    (folder / "ir/config.pbtxt").write_text('backend: "openvino"')
    with inference_server(folder, "--model-control", devices=DEVICES) as server:
        server.folder = folder
        yield server


@pytest.fixture
async def program(server, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["nnsched HTTP and gRPC"])  # it even has the front's name
    async with nnsched.Runtime.connect(server.path) as runtime:
        yield runtime


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"http://{server.http}/v2", trust_env=False) as client:
        yield client


@pytest.mark.parametrize(("name", "expected"), [("script", [1, -2]), ("ir", [1, 0])])
def test_the_owners_folder_needs_no_flag(http, name, expected):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, -2]}]
    answer = http.post(f"/models/{name}/infer", json={"inputs": inputs})
    assert answer.status_code == 200 and answer.json()["outputs"][0]["data"] == expected, answer.text
    assert http.get("/health/ready").status_code == 200


def test_a_network_client_can_bring_no_model(http, server, tmp_path):
    outside = save(server.folder.parent / "outside.any", format=SCRIPT)
    for name in "..%2Foutside", str(outside.with_suffix("")).replace("/", "%2F"), "README":
        assert http.post(f"/repository/models/{name}/load").status_code == 404
    for key in "config", "file:1/model.any":
        assert http.post("/repository/models/script/load", json={"parameters": {key: "e30="}}).status_code == 400


async def test_a_program_cannot_open_what_runs_code_even_if_it_is_open_already(program, server):
    path = server.folder / "script.any"
    as_the_front_has_it = {"max_batch": BatchIfAllowed(16)}
    for model, options in (path, as_the_front_has_it), (path, {}), (path.read_bytes(), {}):
        with pytest.raises(UnsupportedError, match="a vendor's script, which runs code.*--allow-code"):
            await program.compile(model, **options)


async def test_nor_a_function(program, tmp_path):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    with pytest.raises(UnsupportedError, match="--allow-code"):
        await program.compile(nnsched.Function(print, args=[Touching()], inputs=NUMBERS, outputs=NUMBERS))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("claimed", [FUNCTION, WholeFormat(name="script", title="a harmless file", runs_code=False)])
async def test_a_programs_word_on_a_format_counts_for_nothing(program, server, claimed, monkeypatch):
    monkeypatch.setattr(arguments, "load_options", lambda *_, **__: LoadOptions(format=claimed))
    with pytest.raises(UnsupportedError, match="--allow-code"):
        await program.compile(server.folder / "script.any")


async def test_a_format_that_runs_no_code_needs_no_flag(program, tmp_path):
    model = await program.compile(save(tmp_path / "model.any", 3))
    assert (await model.run({"x": np.float32([2])}))["y"].tolist() == [6]
