"""Which models a folder has, and which file is each of their versions."""

import os
import re
from pathlib import Path
from typing import Any

from nnsched import InvalidModelError, UnsupportedError

ONNX, TFLITE = "onnxruntime_onnx", "tensorflow_lite"
_PLATFORMS = {".onnx": ONNX, ".ort": ONNX, ".tflite": TFLITE}
_BACKENDS = {"onnxruntime": ONNX, "tflite": TFLITE, "armnn_tflite": TFLITE}
# By these Triton tells the back end of a model whose config names none.
_OTHERS_FILES = {
    "model.py": "python",
    "model.plan": "tensorrt",
    "model.pt": "pytorch",
    "model.xml": "openvino",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.dali": "dali",
}
_LEFT_BY_TOOLS = "__pycache__", "__MACOSX", "lost+found"


def scan(folder: Path) -> dict[str, list[Path]]:
    """By name, the folder or the file of each model. Names that clients give are only ever looked up in this."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _LEFT_BY_TOOLS or not path.name.isprintable():
            continue
        if os.path.isdir(path):
            found.setdefault(path.name, []).append(path)
        elif path.suffix.lower() in _PLATFORMS:
            found.setdefault(path.stem, []).append(path)
    return found


def inside(folder: Path, name: str) -> Path:
    if os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == os.pardir:
        raise InvalidModelError(f"config.pbtxt names {name!r}, which is outside the model's folder")
    return folder / name


def platform_of(path: Path) -> str:
    return _PLATFORMS.get(path.suffix.lower(), ONNX)


def files(folder: Path, config: Any) -> dict[int, Path]:
    """By version. A folder with no versions is itself version 1."""
    platform, policy = _platform_asked_for(config), config.version_policy
    if config.name not in ("", folder.name):
        raise InvalidModelError(f"config.pbtxt has the name {config.name!r}, but its folder is {folder.name!r}")
    numbered = (each for each in folder.iterdir() if re.fullmatch("0|[1-9][0-9]*", each.name) and each.is_dir())
    versions = {int(each.name): each for each in numbered}
    if not versions and not (config.default_model_filename or _models_in(folder, None)):
        raise InvalidModelError(
            f"the folder {folder.name} has no model; expected one in a folder whose name is its version, "
            "with no leading zero, as in 1/model.onnx"
        )
    versions = versions or {1: folder}
    if policy.HasField("specific"):
        if not (wanted := list(policy.specific.versions)) or not versions.keys() >= set(wanted):
            raise InvalidModelError(f"config.pbtxt asks for the versions {wanted}, and there are {sorted(versions)}")
    else:
        wanted = sorted(versions, reverse=True)[: None if policy.HasField("all") else policy.latest.num_versions or 1]
    return {number: _file_in(versions[number], config.default_model_filename, platform) for number in sorted(wanted)}


def _platform_asked_for(config: Any) -> str | None:
    if config.backend not in ("", *_BACKENDS):
        raise _foreign(f"config.pbtxt has the backend {config.backend!r}")
    if config.platform not in ("", ONNX, TFLITE):
        raise _foreign(f"config.pbtxt has the platform {config.platform!r}")
    if config.backend and config.platform not in ("", _BACKENDS[config.backend]):
        raise InvalidModelError(f"config.pbtxt has the backend {config.backend!r} for the platform {config.platform!r}")
    return config.platform or _BACKENDS.get(config.backend)


def _foreign(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what}; nnsched serves only ONNX and TFLite models, with nothing around them")


def _models_in(folder: Path, platform: str | None) -> list[Path]:
    found = (each for each in sorted(folder.iterdir()) if each.suffix.lower() in _PLATFORMS and each.name[0] != ".")
    return [each for each in found if platform in (None, platform_of(each))]


def _file_in(folder: Path, named: str, platform: str | None) -> Path:
    if named:
        found = [inside(folder, named)]
        if platform and _PLATFORMS.get(found[0].suffix.lower(), platform) != platform:
            raise InvalidModelError(f"config.pbtxt has the platform {platform!r} for the file {named!r}")
    else:
        found = _models_in(folder, platform)
        usual = [each for each in found if each.stem == "model"]
        others = [name for name in _OTHERS_FILES if (folder / name).exists()]
        if others and not usual and not platform:  # any ONNX file here is only a part of that model
            raise _foreign(f"the folder {folder.name} has {others[0]}, for the backend {_OTHERS_FILES[others[0]]!r}")
        found = usual or found
    if len(found) > 1:
        raise InvalidModelError(f"the folder {folder.name} has {len(found)} models; name one as default_model_filename")
    if not found:
        suffixes = [suffix for suffix, its in _PLATFORMS.items() if platform in (None, its)]
        raise InvalidModelError(f"the folder {folder.name} has no file that ends in {' or '.join(suffixes)}")
    return found[0] / "model.onnx" if found[0].is_dir() else found[0]  # which is how Triton keeps external data
