"""ONNX Runtime's builds are separate packages that install the same files, so pip lets each overwrite the last."""

import functools
import importlib.metadata
from pathlib import Path

import onnxruntime as ort


@functools.cache
def rival_builds() -> tuple[str, ...]:
    """What to tell the user, if there are several."""
    installed = map(importlib.metadata.PathDistribution, Path(ort.__file__).parents[1].glob("onnxruntime*.dist-info"))
    builds = sorted(each.name for each in installed if "\nonnxruntime/__init__.py," in (each.read_text("RECORD") or ""))
    if len(builds) < 2:
        return ()
    return (
        f"the packages {' and '.join(builds)} are both installed, and share their files, so only the last one works; "
        f"run `pip uninstall -y {' '.join(builds)} && pip install {builds[-1]}`",
    )
