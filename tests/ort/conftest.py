import pytest
from onnxruntime import InferenceSession as ImportedEarly

import nnsched
import nnsched.ort
from tests.ort.models import source


@pytest.fixture(scope="module")
def blocking():
    with nnsched.BlockingRuntime(["onnxruntime"]) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def make(blocking):
    def make(model, *arguments, kind=ImportedEarly, **options):
        with nnsched.ort.patched(blocking):
            return kind(source(model), *arguments, **options)

    return make


@pytest.fixture
def completed(blocking):
    """How many runs the runtime has done for this test."""
    before = blocking.stats()["requests"]["completed"]
    return lambda: blocking.stats()["requests"]["completed"] - before
