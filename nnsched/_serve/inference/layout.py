"""Each folder in the folder of models is a model, and so is each ONNX or TFLite file there.

A version's folder has a number for its name, with no leading zero. A model's folder that has no versions is itself
version 1. A *whole model* is a file that a driver runs as it is: OpenVINO's IR, a .pt2 or a vendor's. Unless the
config names a file, a version's model is the first of these that it has:

1. `model.onnx`, `model.ort` or `model.tflite`.
2. A whole model named `model`, with any suffix.
3. Its only ONNX or TFLite file.
4. Its only whole model.

Other files, such as a README or labels, do not count. Nor do copies that end in `~`, `.bak`, `.old`, `.orig`, `.part`
or `.tmp`. A whole model that lies in the folder of models itself is served if one of the server's devices takes it,
and no ONNX file, TFLite file or folder has its name. As the server starts, it logs why it skips each other file there.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from nnsched import InvalidModelError, UnsupportedError
from nnsched._serve.inference.recogniser import Recogniser, Whole

ONNX, TFLITE = "onnxruntime_onnx", "tensorflow_lite"
_PLATFORMS = {".onnx": ONNX, ".ort": ONNX, ".tflite": TFLITE}
_BACKENDS = {"onnxruntime": ONNX, "tflite": TFLITE, "armnn_tflite": TFLITE}
# These are code that may change what goes into a model's file and what comes out, so no file can stand for them.
_WRAPPERS = "python", "ensemble"
_DRIVERS = {"pytorch": "torch"}  # where Triton has another name for a driver's engine
# By these Triton tells the back end of a model whose config names none.
_OTHERS_FILES = {
    "model.plan": "tensorrt",
    "model.pt": "pytorch",
    "model.xml": "openvino",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.dali": "dali",
}
_NO_MODELS = "__pycache__", "__MACOSX", "lost+found", "config.pbtxt"
_ENDS_OF_COPIES = "~", ".bak", ".old", ".orig", ".part", ".tmp"  # which a driver would take for the model itself


class Version(NamedTuple):
    path: Path
    platform: str
    is_whole: bool


class Contents(NamedTuple):
    """`models` has the folder or the file of each, by name. Names that clients give are only ever looked up in that."""

    models: dict[str, list[Path]]
    skipped: list[str]  # why each other file is none


def scan(folder: Path, recognise: Recogniser) -> Contents:
    """It blocks."""
    models: dict[str, list[Path]] = {}
    others = []
    for path in _entries(folder):
        if os.path.isdir(path):
            models.setdefault(path.name, []).append(path)
        elif path.suffix.lower() in _PLATFORMS:
            models.setdefault(path.stem, []).append(path)
        else:
            others.append(path)
    skipped, companions, taken = {}, set(), set(models)
    for path in others:
        if path.stem in taken:  # an export leaves such files beside the ONNX model
            skipped[path] = f"{path}: {models[path.stem][0].name} has its name"
            continue
        found = recognise(path)
        if isinstance(found, str):
            skipped[path] = found
        else:
            companions |= {path.with_name(path.stem + suffix) for suffix in found.format.companions}
            if found.has_device:
                models.setdefault(path.stem, []).append(path)
            else:
                skipped[path] = f"{path}: it is {found.format.title}, which no device takes; allow {found.driver!r}"
    return Contents(models, [reason for path, reason in skipped.items() if path not in companions])


def _entries(folder: Path) -> list[Path]:
    names = (name for name in sorted(os.listdir(folder)) if name.isprintable() and name not in _NO_MODELS)
    return [
        folder / name
        for name in names
        if not name.startswith(".") and (os.path.isdir(folder / name) or not name.endswith(_ENDS_OF_COPIES))
    ]


def inside(folder: Path, name: str) -> Path:
    if os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == os.pardir:
        raise InvalidModelError(f"config.pbtxt names {name!r}, which is outside the model's folder")
    return folder / name


def version_of(path: Path, recognise: Recogniser) -> Version:
    """A file that is no model passes for ONNX, as its compile will say what is wrong with it."""
    found = None if path.suffix.lower() in _PLATFORMS else recognise(path)
    if isinstance(found, Whole):
        return Version(path, found.format.name, is_whole=True)
    return Version(path, _PLATFORMS.get(path.suffix.lower(), ONNX), is_whole=False)


def files(folder: Path, config: Any, recognise: Recogniser) -> dict[int, Version]:
    """By version. A folder with no versions is itself version 1."""
    platform, policy = _platform_asked_for(config), config.version_policy
    if config.name not in ("", folder.name):
        raise InvalidModelError(f"config.pbtxt has the name {config.name!r}, but its folder is {folder.name!r}")
    numbered = (each for each in folder.iterdir() if re.fullmatch("0|[1-9][0-9]*", each.name) and each.is_dir())
    versions = {int(each.name): each for each in numbered}
    has_model = versions or config.default_model_filename or _models_in(folder, None) or _whole_in(folder, recognise)
    if not has_model:
        raise InvalidModelError(
            f"the folder {folder.name} has no model; expected one in a folder whose name is its version, "
            f"with no leading zero, as in 1/model.onnx{_what_is_in(folder, recognise)}"
        )
    versions = versions or {1: folder}
    if policy.HasField("specific"):
        wanted = list(policy.specific.versions)
        if not wanted or not versions.keys() >= set(wanted):
            raise InvalidModelError(f"config.pbtxt asks for the versions {wanted}, and there are {sorted(versions)}")
    elif policy.HasField("all"):
        wanted = list(versions)
    else:
        wanted = sorted(versions, reverse=True)[: policy.latest.num_versions or 1]
    return {number: _version_in(versions[number], config, platform, recognise) for number in sorted(wanted)}


def _platform_asked_for(config: Any) -> str | None:
    """Any but ONNX and TFLite is the engine of a whole model."""
    for field in "backend", "platform":
        if getattr(config, field) in _WRAPPERS:
            raise _foreign(f"config.pbtxt has the {field} {getattr(config, field)!r}")
    platforms = {_BACKENDS.get(config.backend, config.backend), config.platform} - {""}
    if len(platforms) > 1 and platforms & {ONNX, TFLITE}:
        raise InvalidModelError(f"config.pbtxt has the backend {config.backend!r} for the platform {config.platform!r}")
    return _BACKENDS.get(config.backend) or config.backend or config.platform or None


def _foreign(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what}; nnsched serves only the files that its drivers take, with nothing around them")


def _models_in(folder: Path, platform: str | None) -> list[Path]:
    platforms = {each: _PLATFORMS.get(each.suffix.lower()) for each in _entries(folder)}
    return [each for each, its in platforms.items() if its and platform in (None, its)]


def _other_files(folder: Path) -> list[Path]:
    return [each for each in _entries(folder) if each.suffix.lower() not in _PLATFORMS and not each.is_dir()]


def _whole_in(folder: Path, recognise: Recogniser, *, only_usual: bool = False) -> list[Path]:
    paths = (each for each in _other_files(folder) if each.stem == "model" or not only_usual)
    return [each for each in paths if isinstance(recognise(each), Whole)]


def _what_is_in(folder: Path, recognise: Recogniser) -> str:
    """For an error. Of a folder's files, the one that was meant for its model is named so, or else is the largest."""
    paths = (each for each in _other_files(folder) if each.exists() and each.suffix != ".bin")
    likely = max(paths, key=lambda path: (path.stem == "model", path.stat().st_size), default=None)
    found = recognise(likely) if likely else None
    return f"; {found}" if isinstance(found, str) else ""


def _is_for(engine: str, found: Whole | str) -> bool:
    """A back end that is not the file's own engine may do anything around it."""
    words = {engine, engine.partition("_")[0]}  # a platform is an engine and a format, as in tensorrt_plan
    return isinstance(found, Whole) and any(
        _DRIVERS.get(word, word) in (found.format.name, found.driver) for word in words
    )


def _version_in(folder: Path, config: Any, platform: str | None, recognise: Recogniser) -> Version:
    named = [inside(folder, config.default_model_filename)] if config.default_model_filename else []
    if platform in (ONNX, TFLITE):
        found = named or _usual(_models_in(folder, platform))
        if not found:
            suffixes = [suffix for suffix, its in _PLATFORMS.items() if its == platform]
            raise InvalidModelError(f"the folder {folder.name} has no file that ends in {' or '.join(suffixes)}")
    elif platform:
        _check_for_wrapper(folder)
        found = _usual([each for each in named or _other_files(folder) if _is_for(platform, recognise(each))])
        if not found:
            field = "backend" if config.backend else "platform"
            asked = f"config.pbtxt has the {field} {platform!r}"
            raise _foreign(f"{asked}, and the folder {folder.name} has no model for it{_what_is_in(folder, recognise)}")
    else:
        found = named or _of_any_format(folder, recognise)
    if len(found) > 1:
        raise InvalidModelError(f"the folder {folder.name} has {len(found)} models; name one as default_model_filename")
    # A folder is how Triton keeps external data.
    version = version_of(found[0] / "model.onnx" if found[0].is_dir() else found[0], recognise)
    has_sure_format = version.is_whole or version.path.suffix.lower() in _PLATFORMS
    if platform in (ONNX, TFLITE) and has_sure_format and version.platform != platform:
        raise InvalidModelError(f"config.pbtxt has the platform {platform!r} for the file {found[0].name!r}")
    return version


def _usual(paths: list[Path]) -> list[Path]:
    return [each for each in paths if each.stem == "model"] or paths


def _check_for_wrapper(folder: Path) -> None:
    if (folder / "model.py").exists():
        raise _foreign(f"the folder {folder.name} has model.py, for the backend 'python'")


def _of_any_format(folder: Path, recognise: Recogniser) -> list[Path]:
    graphs = _usual(_models_in(folder, None))
    if graphs and graphs[0].stem == "model":
        return graphs
    _check_for_wrapper(folder)
    usual = _whole_in(folder, recognise, only_usual=True)
    if usual:
        return usual
    for name, backend in _OTHERS_FILES.items():
        if (folder / name).exists():  # any other file here is only a part of that model
            raise _foreign(
                f"the folder {folder.name} has {name}, for the backend {backend!r}; {recognise(folder / name)}"
            )
    found = graphs or _whole_in(folder, recognise)
    if not found:
        raise InvalidModelError(f"the folder {folder.name} has no model{_what_is_in(folder, recognise)}")
    return found
