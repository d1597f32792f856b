"""What is refused before any worker starts."""

import functools
import threading

import numpy as np
import pytest

import nnsched
from nnsched import Function, InvalidRequestError

X = {"x": ("float32", (None,))}


def same(x):
    return {"x": x}


async def awaited(x):
    return {"x": x}


def yields(x):
    yield x


class Awaited:
    async def __call__(self, x):
        return {"x": x}


class Uncallable:
    pass


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"target": 3}, "target is a int"),
        ({"target": Uncallable}, "a class with no `__call__`"),
        ({"target": Uncallable()}, "target is a Uncallable"),
        ({"target": "json.dumps"}, "expected 'module:name'"),
        ({"target": awaited}, "asynchronous or a generator"),
        ({"target": functools.partial(awaited)}, "asynchronous or a generator"),
        ({"target": Awaited}, "asynchronous or a generator"),
        ({"target": Awaited()}, "asynchronous or a generator"),
        ({"target": yields}, "asynchronous or a generator"),
        ({"args": "tiny"}, "args is a str"),
        ({"args": {"size": 1}}, "args is a dict"),
        ({"threads": 0}, "threads is 0"),
        ({"inputs": ["x"]}, "inputs is a list"),
        ({"outputs": {}}, "outputs is empty"),
        ({"inputs": {1: ("f", ())}}, "input 1 is misnamed"),
        ({"inputs": {"x": "float32"}}, r"input 'x' is 'float32'; expected \(dtype, shape\)"),
        ({"outputs": {"y": ("flaot32", ())}}, "output 'y' has the dtype 'flaot32'"),
        *(({"inputs": {"x": (each, ())}}, "has the dtype") for each in (None, bytes, dict, ">f4", "M8[s]", "i4,f4")),
        *(({"inputs": {"x": ("f", each)}}, "has the shape") for each in (3, None, (-1,), ("N",), (1.0,), (True,))),
    ],
)
def test_a_bad_argument_is_named(changes, said):
    with pytest.raises(InvalidRequestError, match=said):
        Function(**{"target": same, "inputs": X, "outputs": X} | changes)


@pytest.mark.parametrize(
    ("given", "meant"),
    [(str, object), ("str", object), (np.dtype(object), object), (float, "float64"), (bool, bool), (np.uint8, "u1")],
)
def test_a_dtype_may_be_spelt_in_many_ways(given, meant):
    assert Function(same, inputs={"x": (given, [np.int64(2), None])}, outputs=X)._inputs[0].dtype == np.dtype(meant)


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(nnsched.InvalidModelError, match="same cannot be sent to a worker: .*lock.*`__init__`"):
        nnsched.validate(Function(same, inputs=X, outputs=X, args=[threading.Lock()]))


def test_a_bare_callable_is_told_how_to_become_a_model():
    with pytest.raises(InvalidRequestError, match=r"not a function; wrap it, as in nnsched.Function\("):
        nnsched.validate(same)
