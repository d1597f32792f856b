"""OpenVINO's own format: a graph in an .xml file, with its weights in a .bin.

It is computed in float32 unless the model allows reduced precision, even if its weights were saved as float16. The NPU
computes in float16, so it gets an IR only with reduced precision, or if it is the only device allowed.

A port with several names goes by the name of its operation if that is among them, or else by the first in the alphabet,
with numbers last. One with no name goes by its operation's. Two outputs of one name become "y" and "y_1". Ports may
have numpy's types, strings and bfloat16; any other, such as u4, is refused. `rt_info` becomes the metadata, with keys
such as "model_info.labels". Variables last from request to request, and through an error.

Only OpenVINO's reader for IR sees the file, and no extension is loaded. That is why an IR runs no code.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO
from xml.parsers import expat

import numpy as np

from nnsched import driver

from .._names import unique
from .engine import engine, front_end, linked
from .step import Step

IR = driver.WholeFormat(name="openvino", title="an OpenVINO IR", runs_code=False, companions=(".bin",))
_HEAD_BYTES = 1 << 16  # room for a licence in a comment
_NUMPY_NAMES = {
    **{f"{sign[0]}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "boolean": "bool",
    "bf16": "bfloat16",
    "string": "object",
}


def version_of(file: BinaryIO) -> str | None:
    """That of the IR in a file, or None if it holds none."""
    elements: list[tuple[str, dict[str, str]]] = []

    def refuse(*_: object) -> None:
        raise ValueError("an IR has no document type, whose entities could expand without end")

    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda name, attributes: elements.append((name, attributes))
    parser.StartDoctypeDeclHandler = refuse
    # What follows the first tag is for the engine to judge. It lets space precede the declaration, as XML does not.
    with contextlib.suppress(expat.ExpatError, ValueError, LookupError):
        parser.Parse(file.read(_HEAD_BYTES).lstrip())
    return elements[0][1].get("version") if elements and elements[0][0].lower() == "net" else None


def read_ir(core: Any, model: driver.WholeModel) -> Any:
    with linked({".xml": model.path, **model.companions}) as stem:
        # The core asks this front end first about an .xml. If it declined, the file would go to all the others, and
        # those for other frameworks' files are not known to run nothing. Only the core adapts an IR of version 10.
        if not front_end("ir").supported(f"{stem}.xml"):
            with open(model.path, "rb") as file:
                version = version_of(file)
            raise ValueError(f"OpenVINO cannot read this IR, of version {version}; convert the model again")
        try:
            return core.read_model(f"{stem}.xml")
        except RuntimeError as error:
            if "bin file" not in str(error):
                raise
            raise ValueError("the .bin file with its weights is too short, or is another model's") from None


class LoadedIr(Step, driver.LoadedModel):
    def __init__(
        self,
        graph: Any,
        shapes: Mapping[str, Sequence[int | None]],
        compile_graph: Callable[[Any], Any],
        raise_if_at_fault: Callable[[Exception], None],
    ) -> None:
        input_names = unique(_name(port, port.node) for port in graph.inputs)
        output_names = unique(_name(port, port.node.input_value(0).node) for port in graph.outputs)
        _reshape(graph, {place: shapes[name] for place, name in enumerate(input_names) if name in shapes})
        self.inputs = list(map(_value, input_names, graph.inputs))
        self.outputs = list(map(_value, output_names, graph.outputs))
        self.metadata = dict(_entries(graph.get_rt_info()))
        self.keeps_state = bool(graph.get_variables())
        unranked = [place for place, value in enumerate(self.inputs) if value.shape is None]
        if unranked and self.keeps_state:  # each rank is compiled apart, and would have a state of its own
            name = input_names[unranked[0]]
            raise driver.InvalidRequestError(f"it keeps state, and {name!r} has no rank; give it one with shapes=")
        for port, name in zip(graph.inputs, input_names, strict=True):
            port.tensor.add_names({name})  # by which the step knows an input that is also an output

        def compile_for(ranks: tuple[int, ...]) -> Any:
            ranked = graph.clone() if unranked else graph
            _reshape(ranked, {place: [None] * ranks[place] for place in unranked})
            return compile_graph(ranked)

        super().__init__(self, compile_for, raise_if_at_fault)

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        try:
            return super().execute(inputs, outputs)
        except RuntimeError:
            if self.keeps_state:
                self._renew(tuple(array.ndim for array in inputs))
            raise

    def abort(self) -> None:
        if not self.keeps_state:  # or some variables would be a run ahead of the others
            super().abort()

    def _renew(self, ranks: tuple[int, ...]) -> None:
        """A failure spoils the compiled model, and the runtime leaves it to one that keeps state to mend itself."""
        values = {variable.name: variable.state for variable in self._request.query_state()}
        self._variant.cache_clear()
        request, *_ = self._variant(ranks)
        for variable in request.query_state():
            variable.state = values[variable.name]
        self._request = request


def _name(port: Any, node: Any) -> str:
    """A port has any number of names. Converters leave the numbers of a traced graph's values among them."""
    preferred = port.node.friendly_name, node.friendly_name
    ordered = sorted(port.names, key=lambda name: (name.isdigit(), name not in preferred, name))
    return str(ordered[0] if ordered else node.friendly_name)


def _reshape(graph: Any, shapes: Mapping[int, Sequence[int | None]]) -> None:
    sizes = {place: [-1 if size is None else size for size in shape] for place, shape in shapes.items()}
    try:
        if sizes:
            graph.reshape({place: engine().PartialShape(each) for place, each in sizes.items()})
    except RuntimeError as error:
        raise driver.InvalidRequestError(f"OpenVINO cannot give its inputs these shapes: {error}") from None


def _value(name: str, port: Any) -> driver.ValueInfo:
    kind, shape = port.element_type.get_type_name(), port.partial_shape
    if kind not in _NUMPY_NAMES:
        raise driver.UnsupportedError(f"{name!r} has OpenVINO's type {kind}, which cannot be exchanged as an array")
    if kind == "bf16":
        import ml_dtypes  # noqa: F401  (it teaches numpy the name)
    sizes = tuple(size.get_length() if size.is_static else None for size in shape) if shape.rank.is_static else None
    return driver.ValueInfo(name, np.dtype(_NUMPY_NAMES[kind]), sizes)


def _entries(info: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in info.items():
        content = getattr(value, "value", value)
        if isinstance(content, dict):
            yield from _entries(content, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(content)
