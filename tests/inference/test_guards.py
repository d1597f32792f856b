"""Bodies as people write them, limits, and who may call."""

import gzip
import json
import os
import shutil
import ssl
import subprocess
import uuid
from pathlib import Path

import httpx
import numpy as np
import pytest

from servers import inference_server
from tests.graphs import RELU, RELU_OF_X, X, parse
from tests.inference.clients import BFLOAT16, Client
from tests.serve.test_processes import cli

INFER = "/v2/models/relu/infer"


def body(data, shape=(2,), **more):
    return json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data, **more}]})


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"http://{server.http}", trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    "text",
    [
        body([-1, 2]),
        body([[-1.0], [2e0]]),
        "\ufeff" + body([-1, 2]).replace(" ", "\r\n\t"),
        body([-1, 2], parameters=None),
    ],
)
def test_json_as_people_write_it(http, text):
    assert http.post(INFER, content=text).json()["outputs"][0]["data"] == [0, 2]


def test_large_json_a_bare_body_and_what_json_cannot_hold(http):
    x = np.random.default_rng(0).standard_normal(100_000, np.float32)
    response = http.post(INFER, content=body(x.tolist(), x.shape), headers={"Accept-Encoding": "gzip, deflate"})
    assert np.array_equal(np.float32(response.json()["outputs"][0]["data"]), x.clip(0))
    assert "Content-Encoding" not in response.headers and "on_device;dur=" in response.headers["Server-Timing"]
    bare = http.post(INFER, content=X["x"].tobytes(), headers={"Inference-Header-Content-Length": "0"})
    assert np.frombuffer(bare.content[-16:], "f").tolist() == RELU_OF_X
    assert http.post(INFER, content=body([1e39, 1])).json()["outputs"][0]["data"] == [np.inf, 1]


@pytest.mark.parametrize(
    ("text", "headers", "status", "message"),
    [
        ("", {}, 400, "missing required field `inputs`"),
        ("{", {}, 400, "truncated"),
        (body([np.nan, 1]), {}, 400, "need binary data"),
        (body([1]), {}, 400, "has 1 elements"),
        (body(["1", 2]), {}, 400, "not FP32"),
        (body([1, None]), {}, 400, "not FP32"),
        (body([1], [1 << 60, 1 << 60]), {}, 400, "too many elements"),
        (body([1], [-1]), {}, 400, "negative"),
        (body([1, 2]).replace("FP32", "FP8"), {}, 400, "expected one of"),
        (body(0).replace("0", "[" * 100_000 + "]" * 100_000), {}, 400, "nested too deeply"),
        (body([1, 2], parameters={"binary_data_size": -8}), {}, 400, "a whole number"),
        (body([1, 2], parameters={"shared_memory_region": "r"}), {}, 400, "no region"),
        (body([1, 2])[:-1] + ', "parameters": {"timeout": "soon"}}', {}, 400, "'timeout' is 'soon'"),
        (body([1, 2])[:-1] + ', "parameters": {"deadline_us": -1}}', {}, 400, "'deadline_us' is -1"),
        (body([1, 2])[:-1] + f', "id": "{"a" * 300_000}"}}', {}, 413, "apart from its tensors' data"),
        (body([1] * 200_000, [200_000]).replace("1, 1]", "1][1]"), {}, 400, "JSON"),
        (body([1, 2, 3]), {}, 400, "over the 2 elements"),
        (body([1, 2]), {"Inference-Header-Content-Length": "999"}, 400, "the body has"),
        (body([1, 2]), {"Content-Encoding": "gzip"}, 400, "not gzip"),
        (gzip.compress(body([1, 2]).encode())[:-9], {"Content-Encoding": "gzip"}, 400, "ends too soon"),
        (gzip.compress(bytes(1 << 27), 1), {"Content-Encoding": "gzip"}, 413, "the limit"),
        (bytes(5 << 20), {}, 413, "the limit"),
        (body([1, 2]), {"Origin": "https://example.com"}, 403, "web pages"),
        (body([1, 2]), {"Sec-Fetch-Site": "cross-site"}, 403, "web pages"),
        (body([1, 2]), {"Host": "rebound.example.com"}, 403, "expected localhost"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals(http, text, headers, status, message):
    response = http.post(INFER, content=text, headers=headers)
    assert (response.status_code, message in response.json()["error"]) == (status, True), response.text


def test_nothing_is_uploaded_and_no_name_leaves_the_folder(http, repository):
    (repository.parent / "outside.onnx").write_bytes(RELU.SerializeToString())
    for name in "..%2Foutside", str(repository.parent / "outside").replace("/", "%2F"), "%2E%2E", "%00", "%FF":
        assert http.post(f"/v2/repository/models/{name}/load").status_code == 404
    assert http.post("/v2/repository/models/relu/load", json={"parameters": {"config": "{}"}}).status_code == 400
    assert "--shared-memory" in http.post("/v2/systemsharedmemory/region/r/register", json={"key": "k"}).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--http", "0.0.0.0:0"], "give --token-file, or --no-token"),
        (["--grpc", "eighty"], "expected PORT, HOST:PORT or unix:PATH"),
        (["--http", "unix:"], "expected a path"),
        (["--http", "0", "--token-file", os.devnull], "has no token"),
        (["--http", "0", "--tls-cert", __file__, "--tls-key", __file__], "have to be PEM"),
        (["--http", "{http}"], "cannot listen at"),
        (["--grpc", "{grpc}"], "cannot listen at"),
        ([], "goes with --http"),
    ],
)
def test_a_mistake_in_starting(server, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    given = (each.format(**vars(server)) for each in arguments)
    refused = cli("serve", "--socket", "socket", "--device", "onnxruntime", "--models", ".", *given)
    assert refused.returncode == 1 and message in refused.stderr.splitlines()[-1] and "Traceback" not in refused.stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
async def test_a_token_tls_and_shared_memory(tmp_path):
    certificate, key, token = (tmp_path / name for name in ("certificate", "key", "token"))
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    token.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    halves = parse("(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }")
    for name, model in ("relu", RELU), ("halves", halves):
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    arguments = "--token-file", token, "--tls-cert", certificate, "--tls-key", key, "--shared-memory"
    shared, allowed = Path("/dev/shm", f"nnsched-test-{uuid.uuid4()}"), {"headers": {"authorization": "Bearer secret"}}
    with inference_server(tmp_path, *arguments, devices=["onnxruntime", "reference"]) as server:
        secure = Client("http asyncio", server, ssl=True, ssl_context=ssl.create_default_context(cafile=certificate))
        for client in secure, Client("grpc asyncio", server, ssl=True, root_certificates=certificate):
            assert await client("is_server_ready")
            for headers in None, {"authorization": "Bearer secre"}:
                assert (await client.refusal(client.infer("relu", X, headers=headers)))[0] == 401
            large = np.arange(2.5e5, dtype=np.float32)
            assert np.array_equal((await client.infer("relu", {"x": large}, **allowed)).as_numpy("y"), large)
            assert (await client.infer("halves", {"x": BFLOAT16}, **allowed)).as_numpy(
                "y"
            ).tolist() == BFLOAT16.tolist()

            for method in "load_model", "unload_model":
                status, text = await client.refusal(client(method, "relu", **allowed))
                assert status == 403 and "--model-control" in text

            shared.write_bytes(X["x"].tobytes() + bytes(16))
            try:
                await client("register_system_shared_memory", "r", f"/{shared.name}", 32, **allowed)
                x, y = client.module.InferInput("x", [4], "FP32"), client.module.InferRequestedOutput("y")
                x.set_shared_memory("r", 16), y.set_shared_memory("r", 16, 16)
                await client("infer", "relu", [x], outputs=[y], **allowed)
                assert np.fromfile(shared, "f")[4:].tolist() == RELU_OF_X
                os.truncate(shared, 0)
                assert (await client.refusal(client("infer", "relu", [x], outputs=[y], **allowed)))[0] == 400
                outside = client("register_system_shared_memory", "s", f"/../..{token}", 1, **allowed)
                assert (await client.refusal(outside))[0] == 400
                await client("unregister_system_shared_memory", "r", **allowed)
            finally:
                shared.unlink()
            await client("close")
