"""Whether the bodies of an If, a Loop or a Scan agree with it."""

from collections.abc import Iterator, Mapping, Sequence

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from nnsched._errors import InvalidModelError
from nnsched._model.onnx import types
from nnsched._model.onnx.faults import CertainFaultError
from nnsched._model.onnx.walk import is_standard, named_bodies


def taken(body: GraphProto) -> list[ValueInfoProto]:
    """Its inputs, less any initializers that are listed among them."""
    initialised = {tensor.name for tensor in body.initializer}
    return [value for value in body.input if value.name not in initialised]


def check_counts(node: NodeProto) -> None:
    for name, body in named_bodies(node):
        if is_standard(node, "If"):
            inputs, outputs = 0, len(node.output)
        elif is_standard(node, "Loop"):
            inputs, outputs = len(node.input), len(node.output) + 1
            carried = inputs - 2
            if carried > len(node.output):
                raise InvalidModelError(f"it carries {carried} values, but has only {len(node.output)} outputs")
        elif is_standard(node, "Scan") and node.input[0]:  # the first revision starts with a further, optional input
            inputs, outputs = len(node.input), len(node.output)
        else:
            return
        for what, given, needed in ("inputs", len(taken(body)), inputs), ("outputs", len(body.output), outputs):
            if given != needed:
                raise InvalidModelError(f"its {name} has {given} {what}; the operation needs {needed}")


def check_types(node: NodeProto, known: Mapping[str, TypeProto]) -> None:
    for names in _alike(node):
        # An optional and its content may stand for each other.
        found = {types.type_name(known[n]).removeprefix("optional(").rstrip(")"): n for n in names if n in known}
        if len(found) > 1:
            both = " and ".join(f"{name!r} is {types.type_name(known[name])}" for name in found.values())
            raise InvalidModelError(f"a body disagrees with it on a type: {both}")
    for what, name, element_type in _single(node):
        if name in known:
            info = types.value_info(name, known[name])
            sizes = [size for size in info.shape or () if isinstance(size, int)]
            if types.element_type(known[name]) != element_type or set(sizes) - {1}:
                expected = TensorProto.DataType.Name(element_type).lower()
                raise (CertainFaultError if node.op_type == "If" else InvalidModelError)(
                    f"its {what} {name!r} is {info.dtype} of shape {info.shape}, not one {expected}"
                )


def _alike(node: NodeProto) -> Iterator[Sequence[str]]:
    """Groups of values that must have one type."""
    graphs = [body for _, body in named_bodies(node)]
    outputs = [[value.name for value in body.output] for body in graphs]
    inputs = [value.name for value in taken(graphs[0])]
    if is_standard(node, "If"):
        yield from zip(node.output, *outputs, strict=True)
    elif is_standard(node, "Loop"):
        yield from zip(node.input[2:], inputs[2:], outputs[0][1:], strict=False)
        yield from zip(node.output, outputs[0][1:], strict=True)
    elif is_standard(node, "Scan") and node.input[0]:
        scanned = next(attribute.i for attribute in node.attribute if attribute.name == "num_scan_inputs")
        yield from zip(node.input, inputs, strict=True)
        yield from zip(inputs[:-scanned], outputs[0], strict=False)
        yield from zip(node.output, outputs[0], strict=True)


def _single(node: NodeProto) -> Iterator[tuple[str, str, int]]:
    """The values that must be one element of a given type."""
    if is_standard(node, "If"):
        yield "condition", node.input[0], TensorProto.BOOL
    elif is_standard(node, "Loop"):
        ((_, body),) = named_bodies(node)
        yield "trip count", node.input[0], TensorProto.INT64
        yield "condition", node.input[1], TensorProto.BOOL
        yield "body's iteration number", taken(body)[0].name, TensorProto.INT64
        yield "body's condition", taken(body)[1].name, TensorProto.BOOL
        yield "body's condition", body.output[0].name, TensorProto.BOOL
