import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from onnx import ModelProto

from nnsched._model.onnx.reading.lifting import lift_weights
from tests.graphs import parse

SOURCE = parse(
    "(float[N] x) => (float[N] y) { y = Sum(x, a, b, c) }",
    a=np.arange(5000, dtype=np.float32),
    b=np.float32([1]),
    c=-np.arange(5000, dtype=np.float32),
).SerializeToString()


def parsed_in_two_parts(source):
    slim, spans = lift_weights(source)
    proto = ModelProto.FromString(slim)
    for position, (begin, end) in spans.items():
        proto.graph.initializer[position].raw_data = source[begin:end]
    return proto


def test_only_large_weights_are_left_out():
    slim, spans = lift_weights(SOURCE)
    assert list(spans) == [0, 2] and len(slim) < 300
    assert parsed_in_two_parts(SOURCE) == ModelProto.FromString(SOURCE)


def test_two_files_end_to_end_are_one_model():
    assert parsed_in_two_parts(SOURCE * 2) == ModelProto.FromString(SOURCE * 2)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.integers(-100, 100) | st.integers(20_000, 20_150), st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused_as_the_parser_alone_would(place, byte):
    (damaged := bytearray(SOURCE))[place] = byte
    try:
        expected = ModelProto.FromString(source := bytes(damaged))
    except DecodeError:
        with pytest.raises(DecodeError):
            parsed_in_two_parts(source)
    else:
        assert parsed_in_two_parts(source) == expected
