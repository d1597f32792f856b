"""Loading and unloading, readiness, and the life of the front process."""

import asyncio
import itertools
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile

import grpc
import httpx
import numpy as np

import nnsched
from nnsched._api.blocking import status_of_server
from servers import inference_server, logged, server_process
from tests.graphs import NEG, RELU, RELU_OF_X, X, parse
from tests.inference.clients import Client, write_model
from tests.model.tflite.building import quantised


def test_what_is_ignored_is_said_once(server):
    Client("grpc", server).own.load_model("rows")
    logged(server, "model_checked' model='rows'", 2)
    (line,) = (line for line in server.log if "config_ignored' model='rows'" in line)
    assert "instance_group; dynamic_batching.max_queue_delay_microseconds" in line


async def test_a_new_version_drops_no_request_and_a_bad_one_changes_nothing(server, repository):
    client, seen = Client("grpc asyncio", server), []
    write_model(repository / "changing", RELU)
    await client("load_model", "changing")

    async def keep_calling():
        while seen.count(("2", 1)) < 20:
            result = await client.infer("changing", X)
            seen.append((result.get_response().model_version, result.as_numpy("y")[0]))

    callers = asyncio.gather(*(keep_calling() for _ in range(4)))
    write_model(repository / "changing", parse("(float x) => (float y) { y = Nope(x) }"), version=3)
    assert (await client.refusal(client("load_model", "changing")))[0] == 400
    (repository / "changing/3").rename(repository / "changing/withdrawn")
    write_model(repository / "changing", NEG, version=2)
    await client("load_model", "changing")
    await callers
    assert set(seen) == {("1", 0), ("2", 1)}
    await client("unload_model", "changing")
    assert await client.refusal(client.infer("changing", X)) == (404, "changing is not loaded: unloaded")
    with nnsched.BlockingRuntime.connect(server.path) as runtime:
        while "changing" in json.dumps(status_of_server(runtime)):
            await asyncio.sleep(0.01)
    await client("close")


def test_load_runs_a_scenario_against_it(server, tmp_path):
    stream = '[[streams]]\nname = "{0}"\nmodel = "{1}"\nshapes = {{ x = [{{ min = 2, max = 4 }}] }}\ntimeout = {2}\n'
    stream += 'arrivals = {{ kind = "periodic", rate = 20 }}\n'
    streams = itertools.starmap(stream.format, [("a", "models/relu.onnx", 60), ("b", "slow", 0.1)])
    (path := tmp_path / "scenario.toml").write_text("duration = 0.5\nwarmup = 1\n" + "".join(streams))
    command = [sys.executable, "-m", "nnsched", "load", path, "--json", "--report", tmp_path / "page.html", "--target"]
    (run,) = json.loads(subprocess.run([*command, server.http], stdout=subprocess.PIPE, check=True).stdout)["runs"]
    assert [(each["sent"], each["completed"]) for each in run["streams"]] == [(10, 10), (10, 0)]
    assert (
        "answers 404" in subprocess.run([*command, f"{server.http}/elsewhere"], capture_output=True, text=True).stderr
    )


async def test_unix_sockets_and_health(tmp_path):
    """Each socket is private, takes the place of a stale one, and goes even if the server is killed."""
    write_model(tmp_path / "models/relu {1} 100%", RELU)
    (tmp_path / "models/broken.onnx").write_text("<html>")
    with tempfile.TemporaryDirectory() as folder:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(f"{folder}/http")
        flags = "--http", f"unix:{folder}/http", "--grpc", f"unix://{folder}/grpc", "--model-control"
        with server_process(arguments=["--models", tmp_path / "models", *flags]) as server:
            logged(server, "event='ready'")
            assert [stat.S_IMODE(os.stat(f"{folder}/{name}").st_mode) for name in ("http", "grpc")] == [0o600] * 2
            server.grpc = f"unix:{folder}/grpc"
            client, transport = Client("grpc asyncio", server), httpx.AsyncHTTPTransport(uds=f"{folder}/http")
            async with (
                httpx.AsyncClient(transport=transport) as http,
                grpc.aio.insecure_channel(server.grpc) as channel,
            ):
                assert (await client.infer("relu {1} 100%", X)).as_numpy("y").tolist() == RELU_OF_X
                assert (await http.get("http://any/v2/models/relu%20%7B1%7D%20100%25/ready")).json()["ready"]
                check = channel.unary_unary("/grpc.health.v1.Health/Check")
                watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")

                async def readiness():
                    return (
                        (await http.get("http://any/v2/health/ready")).status_code,
                        await check(b""),
                        await watch.read(),
                    )

                assert await readiness() == (503, b"\x08\x02", b"\x08\x02")
                await client("unload_model", "broken")
                assert await readiness() == (200, b"\x08\x01", b"\x08\x01")
            await client("close")
        assert not os.listdir(folder)  # the front has ended, since its log has


async def test_the_front_is_replaced_and_sigterm_finishes_its_requests(tmp_path):
    write_model(tmp_path / "relu", RELU)
    (tmp_path / "lite.tflite").write_bytes(bytes(quantised()))
    slow = json.dumps({"driver": "simulated", "delay": 0.5})
    with (
        inference_server(tmp_path, devices=[slow, "litert"]) as server,
        nnsched.BlockingRuntime.connect(server.path) as runtime,
    ):
        os.kill(status_of_server(runtime)["programs"][0]["pid"], signal.SIGKILL)
        logged(server, "event='ready'", 2)
        server.http = logged(server, "'http' address='(.*)'", 2)[1]
        client = Client("http asyncio", server)
        (x,) = (await client("get_model_metadata", "lite"))["inputs"]
        await client.infer("lite", {"x": np.zeros(x["shape"], x["datatype"].lower())})
        call = asyncio.create_task(client.infer("relu", X))
        while not (status_of_server(runtime)["programs"][0]["active"] or call.done()):  # a slow look may miss it
            await asyncio.sleep(0.01)
        server.terminate()
        assert (await call).as_numpy("y").tolist() == RELU_OF_X and await asyncio.to_thread(server.wait) == 0
        await client("close")
