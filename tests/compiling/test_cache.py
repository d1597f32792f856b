import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnsched
import real_models
from nnsched import Device, Preference, Priority, _cache
from nnsched._compiling import source
from nnsched._os import machine
from nnsched._supervision.helper import Helper
from tests.graphs import X, alternating, assert_matches, parse, plain_run
from tests.rigging import rig

ENGINES = ["onnxruntime", "openvino", "reference"]
INPUTS = {"x": np.ones((2, 32), np.float32)}


def large(seed=0):
    """Its weights are a part of their own in the cache."""
    weights = np.random.default_rng(seed).standard_normal((32, 8192), np.float32)
    return parse("(float[N,32] x) => (float[N,8192] y) { y = MatMul(x, w) }", w=weights)


def weighted(seed=0, last="Neg"):
    weights = np.random.default_rng(seed).standard_normal((32, 32), np.float32)
    return parse(f"(float[N,32] x) => (float[N,32] y) {{ a = MatMul(x, w)  b = Relu(a)  y = {last}(b) }}", w=weights)


@pytest.fixture(scope="module")
async def cached(tmp_path_factory):
    devices = [*ENGINES, Device("onnxruntime", name="second"), Device("simulated", level=1)]
    async with nnsched.Runtime(devices, cache_dir=(folder := tmp_path_factory.mktemp("cache"))) as runtime:
        yield runtime, folder


@pytest.fixture
def empty(cached):
    for path in cached[1].glob("*/*"):
        path.unlink()
    return cached


def tokens(model):
    return [step.cache_token for step in model.plan.steps]


def warm(model):
    return [step.from_cache for step in model.plan.steps]


@pytest.mark.parametrize("devices", [ENGINES[:1], ENGINES], ids=["one step", "several"])
async def test_a_token_changes_with_all_that_matters(empty, tmp_path, devices):
    runtime, _ = empty

    async def tokens_of(proto, on=devices, **options):
        return tokens(await runtime.compile(proto, placement=alternating(*on), **options))

    usual = await tokens_of(weighted())
    assert [len(token) for token in set(usual)] == [32] * len(devices)
    assert await tokens_of(weighted().SerializeToString(), max_queued=5) == usual
    others = [
        await tokens_of(weighted(last="Abs")),
        await tokens_of(weighted(seed=1)),
        await tokens_of(weighted(), cache_token=b"mine"),
        await tokens_of(weighted(seed=1), cache_token=b"mine"),
        await tokens_of(weighted(), preference=Preference.THROUGHPUT),
        await tokens_of(weighted(), priority=Priority.HIGH),
        await tokens_of(weighted(), reduced_precision=True),
        await tokens_of(weighted(), on=["second"]),
        (await tokens_of(weighted(), on=["onnxruntime", "onnxruntime", "second"]))[:1],
    ]
    for seed in 0, 1:
        (folder := tmp_path / str(seed)).mkdir()
        onnx.save(weighted(seed), folder / "model.onnx", save_as_external_data=True, location="weights")
        others.append(await tokens_of(folder / "model.onnx"))
    every = [token for each in (usual, *others) for token in each]
    assert len(set(every)) == len(every)


async def test_a_token_is_the_same_in_another_runtime_unless_the_device_differs(tmp_path):
    async def tokens_on(folder, **options):
        devices = [Device("simulated", name=name, **options) for name in "ab"]
        async with nnsched.Runtime(devices, cache_dir=folder) as runtime:
            return [
                t for on in ("a", "ab") for t in tokens(await runtime.compile(weighted(), placement=alternating(*on)))
            ]

    usual, again, newer, other, off = await asyncio.gather(
        tokens_on(tmp_path / "1"),
        tokens_on(tmp_path / "2"),
        tokens_on(tmp_path / "1", version="2"),
        tokens_on(tmp_path / "1", delay=0.001),
        tokens_on(None),
    )
    assert usual == again
    assert len({*usual, *newer, *other}) == 12
    assert off == [None] * 4


def test_the_hardware_is_known_by_its_instruction_sets_and_not_by_its_clock(monkeypatch):
    def name_of(text):
        monkeypatch.setattr(Path, "read_text", lambda _: text)
        return machine.processor()

    assert name_of("flags : avx\ncpu MHz : 1") == name_of("flags : avx\ncpu MHz : 2") != name_of("flags : avx amx")


@pytest.mark.parametrize("harm", ["none", "truncate", "alter", "other version", "delete"])
async def test_harm_to_any_entry_ends_in_a_right_model_and_a_mended_cache(empty, harm):
    runtime, folder = empty

    async def compile_and_check():
        model = await runtime.compile(weighted(), placement=alternating(*ENGINES))
        assert_matches(await model.run(INPUTS), plain_run(weighted(), INPUTS))
        await model.aclose()
        return model

    assert warm(await compile_and_check()) == [False] * 3
    paths, recompiled = sorted(folder.glob("entries/*")), 0
    for path in paths:
        data = path.read_bytes()
        harmed = {
            "truncate": data[: len(data) // 2],
            "alter": data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
            "other version": data[:7] + b"\1" + data[8:],
        }
        path.unlink() if harm == "delete" else path.write_bytes(harmed.get(harm, data))
        recompiled += warm(await compile_and_check()).count(False)
        assert warm(await compile_and_check()) == [True] * 3
    assert (len(paths), recompiled) == (5, 0 if harm == "none" else 3)


async def test_new_external_weights_under_an_old_graph(empty, tmp_path):
    runtime, _ = empty
    onnx.save(weighted(), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    await runtime.compile(path, devices=["onnxruntime"], cache_token="v1")
    (tmp_path / "weights").write_bytes(weighted(1).graph.initializer[0].raw_data)
    model = await runtime.compile(path, devices=["onnxruntime"], cache_token="v1")
    assert_matches(await model.run(INPUTS), plain_run(weighted(1), INPUTS))
    (tmp_path / "weights").unlink()
    with pytest.raises(nnsched.InvalidModelError, match="missing"):
        await runtime.compile(path, devices=["onnxruntime"])


async def test_a_driver_with_no_cache_files_gets_the_cached_graph(empty):
    proto = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.float32([1, 2, 3, 4]))
    for _ in range(2):
        model = await empty[0].compile(proto, devices=["simulated"])
        assert ((await model.run(X))["y"].tolist(), warm(model)) == ([0, 4, 0, 8], [False])


async def test_a_warm_compile_of_a_real_model_repeats_the_measurements_and_survives_the_caches_loss(empty, monkeypatch):
    runtime, folder = empty
    rig(monkeypatch, lambda device: 1.0 if device == "onnxruntime" else 2.0)  # a close race would not be kept
    path, inputs = real_models.ocr_detector(), {"x": np.random.default_rng(0).random((1, 3, 96, 96), np.float32)}
    cold, again = [await runtime.compile(path, devices=ENGINES, sample=inputs) for _ in range(2)]
    assert {"onnxruntime", "openvino"} <= {trial.name for trial in cold.plan.trials if trial.seconds}
    assert (again.plan.trials, tokens(again), warm(again)) == (cold.plan.trials, tokens(cold), [True])
    assert "earlier compile" in again.plan.basis
    for entry in folder.glob("*/*"):
        entry.write_bytes(b"")
    assert_matches(await again.run(inputs), plain_run(path, inputs))


async def test_a_warm_compile_needs_no_helper_and_hashes_no_large_file(empty, tmp_path, monkeypatch):
    runtime, _ = empty
    monkeypatch.setattr(source, "_SETTLED_NS", 0)
    onnx.save(large(), path := tmp_path / "model.onnx")
    if subprocess.check_output(["stat", "-fc", "%T", path]) == b"tmpfs\n":
        pytest.skip("a file that is only in memory is hashed every time")
    for _ in "one that serves at once", "one that waits for the cache to be written":
        await runtime.compile(path)
    with monkeypatch.context() as patch:
        patch.delattr(Helper, "begin")
        patch.delattr(source, "sha256")
        patch.delattr(_cache, "crc32")
        model = await runtime.compile(path)
    assert warm(model) == [True]
    assert_matches(await model.run(INPUTS), plain_run(large(), INPUTS))

    before = path.stat()
    path.write_bytes(large(1).SerializeToString())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_matches(await (await runtime.compile(path)).run(INPUTS), plain_run(large(1), INPUTS))


@pytest.mark.parametrize("device", ["onnxruntime", "openvino", "reference"])
@pytest.mark.parametrize("harm", ["alter", "truncate", "alter, and kill", "delete, and kill"])
async def test_an_open_model_survives_harm_to_the_files_that_it_runs_from(empty, device, harm):
    runtime, folder = empty
    await (await runtime.compile(large(), devices=[device])).aclose()
    model, expected = await runtime.compile(large(), devices=[device]), plain_run(large(), INPUTS)
    assert_matches(await model.run(INPUTS), expected)
    (part,) = _cache.Cache(folder)._parts_of(*tokens(model))
    if harm.startswith("delete"):
        part.unlink()
    else:
        with part.open("r+b") as file:
            file.write(bytes(part.stat().st_size)) if harm.startswith("alter") else file.truncate(0)
    for pid in runtime.devices[device].pids if harm.endswith("kill") else ():
        os.kill(pid, signal.SIGKILL)
    for result in await asyncio.gather(*(model.run(INPUTS) for _ in range(3))):
        assert_matches(result, expected)
    assert ([step.device for step in model.plan.steps], model.plan.failures) == ([device], ())
    await model.aclose()


async def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    async with nnsched.Runtime(["onnxruntime"], cache_dir=tmp_path / "file") as runtime:
        assert_matches(await (await runtime.compile(weighted())).run(INPUTS), plain_run(weighted(), INPUTS))


def test_two_processes_at_once_then_the_command(tmp_path):
    onnx.save(weighted(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **INPUTS)

    def start(*arguments):
        command, environment = (
            [sys.executable, "-P", "-m", "nnsched", *arguments],  # the cache folder here has the same name
            os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        )
        return subprocess.Popen([*command, "--json"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE)

    def finish(process):
        return json.loads(process.communicate()[0])

    run = "run", "model.onnx", "--input", "in.npz", "--device", "onnxruntime", "--output"
    list(map(finish, [start(*run, "0.npz"), start(*run, "1.npz")]))
    assert finish(start(*run, "2.npz"))["plan"]["steps"][0]["from_cache"]
    for number in range(3):
        with np.load(tmp_path / f"{number}.npz") as outputs:
            assert_matches(outputs, plain_run(weighted(), INPUTS))
    assert [finish(start("cache", action))["entries"] for action in ("show", "clear")] == [3, 0]


@pytest.mark.skipif(not os.environ.get("NNSCHED_LARGE_TESTS"), reason="set NNSCHED_LARGE_TESTS=1; it needs 10 GB")
@pytest.mark.timeout(600)
async def test_over_two_gigabytes_of_external_weights(tmp_path):
    rows, proto = (
        300_000,
        parse("(int64[N] x) => (float[N,1024] y) { a = Gather(u, x)  b = Gather(v, x)  y = Add(a, b) }"),
    )
    table = np.memmap(tmp_path / "weights", np.float32, "w+", shape=(2, rows, 1024))
    table[0, -1], table[1, -1] = 1, 2
    table.flush()
    for number, name in enumerate("uv"):
        tensor = proto.graph.initializer.add(name=name, data_type=1, dims=table.shape[1:], data_location=1)
        for key, value in ("location", "weights"), ("offset", number * table[0].nbytes):
            tensor.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    async with nnsched.Runtime(ENGINES[:2], cache_dir=tmp_path / "cache") as runtime:
        for devices in ENGINES[:2], ENGINES[:1]:
            model = await runtime.compile(tmp_path / "model.onnx", placement=alternating(*devices))
            assert (await model.run({"x": [0, rows - 1]}))["y"][:, 0].tolist() == [0, 3]
            await model.aclose()


@pytest.mark.parametrize("folder", [None, "/dev/shm"])
@pytest.mark.parametrize("is_external", [False, True])
async def test_weights_that_are_edited_through_a_mapping_are_read_again(empty, monkeypatch, folder, is_external):
    runtime, _ = empty
    monkeypatch.setattr(source, "_SETTLED_NS", 0)
    proto = parse("(int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=np.zeros(1 << 20, np.float32))
    with tempfile.TemporaryDirectory(dir=folder, prefix="nnsched-test-") as name:
        onnx.save(proto, path := f"{name}/model.onnx", save_as_external_data=is_external, location="weights")
        mapped = np.memmap(f"{name}/weights" if is_external else path, np.uint8, "r+")
        start = 0 if is_external else mapped.tobytes().index(bytes(1 << 22))
        for value in 1, 2, 3:  # all but the first find their page dirty, unless it has been written back
            time.sleep(0.02)  # the clock of files is coarse
            mapped[start + 400_000 : start + 400_004] = np.float32([value]).view(np.uint8)
            assert (await (await runtime.compile(path)).run({"i": [100_000]}))["y"].tolist() == [value]
