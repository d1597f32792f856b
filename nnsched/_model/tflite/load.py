"""Reads one signature of a TFLite model into the graph view."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from nnsched._errors import InvalidModelError, InvalidRequestError, UnsupportedError
from nnsched._errors import describe as describe_error
from nnsched._graph import Graph, LoadOptions, ValueInfo
from nnsched._model import edges
from nnsched._model.order import needed_in_order
from nnsched._model.tflite import resources, rules, schema
from nnsched._model.tflite.schema import Part, listed
from nnsched._model.tflite.wiring import Wiring
from nnsched._model.tflite.writing import write
from nnsched._model.view import AtHome
from nnsched.driver import StepModel

_DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass
class TfliteModel:
    root: Part
    main: Part  # the subgraph that is run
    graph: Graph
    operators: list[list[Part]]  # for each node: those that decode its weights, and then its own
    names: list[str]  # of each tensor of `main`, all different
    indices: dict[str, int]  # by name. A variable tensor has several.
    infos: dict[str, ValueInfo]  # of those that can pass between steps
    variables: dict[str, str]
    defaults: dict[str, NDArray[Any]]


def load(source: bytes, options: LoadOptions, at_home: AtHome) -> TfliteModel:
    root = rules.parse(source)
    chosen = _signature(root, options.signature)
    main = root.subgraphs[chosen.subgraphIndex if chosen else 0]
    if not main.outputs:
        raise InvalidModelError("it has no outputs")
    main.inputs = list(dict.fromkeys(main.inputs))
    edges.check_names("overridable", options.overridable, (), "inputs with a default")

    is_whole = resources.has_effects(root, main)
    exposed = resources.expose(root, main) if is_whole else []
    names = _unique_names(main, {each.tensorIndex: schema.text(each.name) for each in listed(chosen and chosen.inputs)})
    _reshape(root, main, {names[index]: index for index in main.inputs}, options.shapes)
    results = {schema.text(each.name): each.tensorIndex for each in listed(chosen and chosen.outputs)}
    results = results or {names[index]: index for index in main.outputs}
    main.inputs += [each.given for each in exposed]

    wiring = Wiring(root, main, names)
    outputs = {name: wiring.result(name, results[name]) for name in edges.chosen_outputs(options, results)}
    variables = {names[index]: latest for index, latest in wiring.latest.items()}
    inputs = (*(names[index] for index in main.inputs), *variables)
    variables |= {names[each.given]: names[each.next] for each in exposed}
    outputs |= {name: name for name in variables.values()}
    if is_whole:
        wiring.join(list(inputs), list(outputs.values()))
    order = needed_in_order(wiring.nodes, {*inputs, *(names[index] for index in wiring.weights)}, outputs.values())
    graph = Graph(tuple(wiring.nodes[position] for position in order), inputs, outputs)

    indices, infos = {name: index for index, name in enumerate(names)} | wiring.aliases, _describe(root, main, names)
    infos |= {name: msgspec.structs.replace(infos[names[index]], name=name) for name, index in wiring.aliases.items()}
    for name in (name for name in (*inputs, *outputs.values()) if name not in infos):
        kind_name = schema.TYPE_NAMES[main.tensors[indices[name]].type].lower()
        raise UnsupportedError(f"{name!r} has the type {kind_name}, which cannot be an input or an output")
    defaults = {name: _zero(infos[name], main.tensors[indices[name]]) for name in variables}
    for each in (each for each in exposed if each.reading):
        defaults[names[each.given]] = _first_value(root, each, infos[names[each.next]], at_home)
    operators = [wiring.operators[position] for position in order]
    return TfliteModel(root, main, graph, operators, names, indices, infos, variables, defaults)


def _zero(info: ValueInfo, tensor: Part) -> NDArray[Any]:
    """As LiteRT resets a variable tensor."""
    zero = info.zero_point if info.dtype == np.int8 and isinstance(info.zero_point, int) else 0
    return np.full(listed(tensor.shape), zero if info.is_numeric else "", info.dtype)


def _first_value(root: Part, variable: resources.Variable, info: ValueInfo, at_home: AtHome) -> NDArray[Any]:
    graph = write(root, variable.reading)
    try:
        step = StepModel(graph=graph, weights=memoryview(b""), inputs=(), outputs=(info,), format="tflite")
        return np.asarray(at_home(step).execute([], [None])[0])
    except Exception as error:
        raise InvalidModelError(f"its variable {variable.name!r} cannot be started: {describe_error(error)}") from None


def _reshape(root: Part, main: Part, inputs: dict[str, int], shapes: Mapping[str, Sequence[int | None]]) -> None:
    """The sizes of all that is computed are then left to the engine."""
    edges.check_names("shapes", shapes, inputs, "inputs")
    for name, sizes in shapes.items():
        tensor = main.tensors[inputs[name]]
        declared = listed(tensor.shape) or ([] if tensor.hasRank else None)
        edges.check_rank(name, sizes, declared)
        tensor.shape = [
            (declared or [1] * len(sizes))[axis] if size is None else size for axis, size in enumerate(sizes)
        ]
        tensor.shapeSignature = [-1 if size is None else size for size in sizes]
    if shapes:
        for operator in main.operators:
            if any(
                schema.data_of(root, main.tensors[index]) is None for index in listed(operator.inputs) if index != -1
            ):
                for tensor in (main.tensors[index] for index in listed(operator.outputs)):
                    tensor.shapeSignature = [-1] * len(listed(tensor.shape)) or None


def _signature(root: Part, wanted: str | None) -> Part:
    found = {schema.text(each.signatureKey): each for each in root.signatureDefs}
    if wanted is None and len(found) < 2:
        return next(iter(found.values()), None)
    key = _DEFAULT_SIGNATURE if wanted is None else wanted
    if key not in found:
        problem = "it has several signatures, so pass one" if wanted is None else f"it has no signature {wanted!r}"
        raise InvalidRequestError(f"{problem}; it has {list(found) or 'none'}")
    return found[key]


def _unique_names(main: Part, given: dict[int, str]) -> list[str]:
    """Names may be missing or repeated. Inputs and outputs get the first pick."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys((*main.inputs, *main.outputs, *range(len(main.tensors)))):
        name = given.get(index) or schema.text(main.tensors[index].name) or f"tensor_{index}"
        while name in taken:
            name += f"#{index}"
        names[index] = name
        taken.add(name)
    return [names[index] for index in range(len(names))]


def _describe(root: Part, main: Part, names: list[str]) -> dict[str, ValueInfo]:
    # An empty shape is a scalar's or an unknown one. Only newer converters say which.
    tells_ranks = any(tensor.hasRank for tensor in main.tensors)
    free = {index for index, tensor in enumerate(main.tensors) if -1 in listed(tensor.shapeSignature)}
    is_stale = bool(free) and free <= set(main.inputs)  # someone has freed an input's size, and nothing else
    infos = {}
    for index, (name, tensor) in enumerate(zip(names, main.tensors, strict=True)):
        is_constant = schema.data_of(root, tensor) is not None
        is_given = is_constant or tensor.isVariable or index in main.inputs
        info = describe(name, tensor, is_scalar=tensor.hasRank or is_constant or (is_given and not tells_ranks))
        if info:
            is_loose = is_stale and not is_given and info.shape
            infos[name] = msgspec.structs.replace(info, shape=(None,) * len(info.shape or ())) if is_loose else info
    return infos


def describe(name: str, tensor: Part, *, is_scalar: bool) -> ValueInfo | None:
    """`is_scalar` is what an empty shape means."""
    dtype = schema.dtype_of(tensor)
    if dtype is None:
        return None
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    shape = tuple(size if size >= 0 else None for size in sizes) if sizes or is_scalar else None
    scales = schema.scales_of(tensor)
    if not scales:
        return ValueInfo(name, dtype, shape)
    zeros = listed(tensor.quantization.zeroPoint)
    if len(scales) == 1:
        return ValueInfo(name, dtype, shape, scale=scales[0], zero_point=zeros[0])
    return ValueInfo(name, dtype, shape, scale=tuple(scales), zero_point=tuple(zeros * (len(scales) // len(zeros))))
