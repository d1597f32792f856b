"""ONNX Runtime's session interface on nnsched, for code that was written for that."""

import onnxruntime  # noqa: F401  (first, since under `nnsched exec` this imports the modules below)

from nnsched._ort.hooks import InferenceSession
from nnsched._ort.patching import patched

__all__ = ["InferenceSession", "patched"]
