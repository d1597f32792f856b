"""A served folder takes any file that a device's driver does, and nothing that only lies beside one."""

import pytest

import nnsched
from nnsched._serve.inference import config, layout
from nnsched._serve.inference.exchange import RefusedError
from nnsched._serve.inference.recogniser import Recogniser
from tests.graphs import RELU
from tests.inference.direct import Direct, connection
from tests.vendor_driver import SCRIPT, Vendor, save

BATCHED = "max_batch_size: 8"
SHARES = 'parameters { key: "share_state" value { string_value: "%s" } }'


@pytest.fixture(scope="module")
async def runtime():
    async with nnsched.Runtime([Vendor, "onnxruntime"]) as runtime:
        yield runtime


@pytest.fixture
def recognise(runtime):
    return Recogniser(runtime.devices)


def fill(folder, names):
    """What ends in .acme is a vendor's model, and what ends in .hef is one that no driver takes."""
    for name in names.split():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if ".acme" in name:
            save(path)
        else:
            path.write_bytes({".onnx": RELU.SerializeToString(), ".hef": b"\1HEF"}.get(path.suffix, b"some text"))


def test_which_loose_files_are_models(tmp_path, recognise):
    fill(tmp_path, "a.acme a.txt README b.hef c.onnx c.acme d/1/model.onnx d.acme e.acme.bak f.acme f.acme2")
    contents = layout.scan(tmp_path, recognise)
    assert {name: [path.name for path in paths] for name, paths in contents.models.items()} == {
        "a": ["a.acme"],
        "c": ["c.onnx"],
        "d": ["d"],
        "f": ["f.acme", "f.acme2"],
    }
    skipped = "\n".join(contents.skipped)
    assert "b.hef: it is a Hailo HEF" in skipped and "c.onnx has its name" in skipped and "a.weights" not in skipped


def test_a_loose_file_that_no_device_takes_is_not_a_broken_model(tmp_path, recognise):
    fill(tmp_path, "a.acme")
    recognise._formats.clear()
    contents = layout.scan(tmp_path, recognise)
    assert not contents.models and "a scaler, which no device takes" in contents.skipped[0]


def test_a_file_is_asked_about_again_only_when_it_has_changed(tmp_path, recognise, monkeypatch):
    fill(tmp_path, "a.any")
    assert not layout.scan(tmp_path, recognise).models
    save(tmp_path / "a.any")
    assert list(layout.scan(tmp_path, recognise).models) == ["a"]
    monkeypatch.delattr(Recogniser, "_ask")
    assert list(layout.scan(tmp_path, recognise).models) == ["a"]


@pytest.mark.parametrize(
    ("names", "text", "chosen"),
    [
        ("1/model.acme 1/labels.txt 1/README.md 1/model.json", "", "1/model.acme"),
        ("1/net.acme 1/model.txt", "", "1/net.acme"),
        ("net.acme labels.txt", "", "net.acme"),
        ("1/model.acme 1/source.onnx 1/other.acme", "", "1/model.acme"),
        ("1/model.acme 1/model.onnx", "", "1/model.onnx"),
        ("1/model.acme 1/model.onnx", "backend: 'scale'", "1/model.acme"),
        ("1/a.acme 1/b.acme", "platform: 'scale_plan' default_model_filename: 'b.acme'", "1/b.acme"),
    ],
)
def test_which_file_is_a_versions_model(tmp_path, recognise, names, text, chosen):
    fill(tmp_path, names)
    (tmp_path / "config.pbtxt").write_text(text)
    assert config.read([tmp_path], recognise).files[1].path == tmp_path / chosen


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        ("1/a.acme 1/b.acme", "", "has 2 models"),
        ("1/model.hef 1/README.md", "", "has no model; .*Hailo HEF"),
        ("net.hef", "", "has no model; .*Hailo HEF"),
        ("1/model.acme 1/model.py", "", "'python'"),
        ("1/model.acme 1/model.py", "backend: 'scale'", "'python'"),
        ("1/model.acme", "backend: 'python' default_model_filename: 'model.acme'", "backend 'python'"),
        ("1/model.acme", "platform: 'ensemble'", "platform 'ensemble'"),
        ("1/model.acme", "backend: 'resize_and_then_scale'", "has no model for it"),
        ("1/model.onnx", "backend: 'scale' default_model_filename: 'model.onnx'", "has no model for it"),
        ("1/a.acme", "backend: 'onnxruntime' default_model_filename: 'a.acme'", "for the file 'a.acme'"),
    ],
)
def test_a_version_that_is_not_served(tmp_path, recognise, names, text, message):
    fill(tmp_path, names)
    (tmp_path / "config.pbtxt").write_text(text)
    with pytest.raises(nnsched.Error, match=message):
        config.read([tmp_path], recognise)


@pytest.mark.parametrize(("text", "rows"), [(None, 1), (BATCHED, 1), (f"{BATCHED} dynamic_batching {{}}", 8)])
async def test_it_is_batched_only_if_its_config_asks(direct, text, rows):
    fill(direct.folder, "m/1/model.acme")
    if text:
        (direct.folder / "m/config.pbtxt").write_text(text)
    await direct.repository.load("m")
    served = direct.repository.served("m")
    assert (served.most_in_a_batch, served.config.platform) == (rows, "scale")


@pytest.mark.parametrize("text", [None, "sequence_batching {}", SHARES % "false"])
async def test_clients_do_not_share_an_engines_state_unless_its_config_says_so(direct, text):
    (direct.folder / "m/1").mkdir(parents=True)
    save(direct.folder / "m/1/model.acme", keeps_state=True)
    if text:
        (direct.folder / "m/config.pbtxt").write_text(text)
    with pytest.raises(RefusedError, match="keeps state.*share_state"):
        await direct.repository.load("m")
    (direct.folder / "m/config.pbtxt").write_text(SHARES % "true")
    await direct.repository.load("m")
    answers = [await direct.infer({"x": [1]}, connection=connection()) for _ in range(2)]
    assert [each["facts"][0][1] for each in answers] == [1, 2]  # the runs so far


async def test_a_loose_file_is_served_and_one_that_lacks_its_companion_says_so(runtime, tmp_path):
    save(tmp_path / "m.any", 3)
    save(tmp_path / "script", format=SCRIPT)
    direct = Direct(runtime, tmp_path)
    await direct.repository.check_all(direct.service.inferences.is_busy)
    assert direct.repository.is_ready and list(direct.repository.entries) == ["m", "script"]
    assert (await direct.infer({"x": [1, 2]}))["y"] == [3, 6]
    (tmp_path / "m.weights").unlink()
    with pytest.raises(RefusedError, match="m.weights"):
        await direct.repository.load("m")
