"""From bytes to a parsed model that is within the limits."""

from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import FunctionProto, ModelProto, NodeProto

from nnsched._errors import InvalidModelError
from nnsched._model import limits
from nnsched._model.external import ExternalData
from nnsched._model.onnx.reading.lifting import lift_weights
from nnsched._model.onnx.walk import bodies, nested


class _Extent(NamedTuple):
    """How large some nodes are, with every call expanded."""

    operations: int
    added_bytes: int  # by the calls
    nesting: int  # of subgraphs
    call_depth: int


def parse(source: bytes | memoryview, external: ExternalData) -> ModelProto:
    """A large initializer's raw data is left where it is, and `external` has it by the tensor's `segment`."""
    slim, spans = lift_weights(source)
    try:
        proto: ModelProto = ModelProto.FromString(slim)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise limits.too_deep() from None
        # Before version 7, protobuf gives no cause.
        perhaps = "" if ": " in str(error) else f", or {limits.too_deep()}"
        raise InvalidModelError(f"it is not an ONNX model, or it is truncated{perhaps}") from None
    if not proto.HasField("graph"):
        raise InvalidModelError("it has no graph: it is not an ONNX model, or it is truncated")
    if not proto.graph.output:
        raise InvalidModelError("it has no outputs")
    if not proto.opset_import and proto.ir_version >= 3:
        raise InvalidModelError("it imports no opset; it may be truncated")
    for position, (begin, end) in spans.items():
        segment = proto.graph.initializer[position].segment
        segment.begin, segment.end = begin, end
        external.lifted[begin, end] = memoryview(source)[begin:end]
    _check_structure(proto)
    if _has_foreign_text(proto):
        _escape_text(proto)
    return proto


def _has_foreign_text(proto: ModelProto) -> bool:
    """protobuf hands out bytes for a string that is not UTF-8, such as a layer's name from a Windows code page."""
    graph = proto.graph
    edges = (*graph.input, *graph.output)
    texts = [value.name for value in (*edges, *graph.initializer)]
    texts += [dim.dim_param for value in (*edges, *graph.value_info) for dim in value.type.tensor_type.shape.dim]
    texts += [text for entry in proto.metadata_props for text in (entry.key, entry.value)]
    for node in nested([*graph.node, *(node for function in proto.functions for node in function.node)]):
        texts += [node.name, node.op_type, node.domain, *node.input[:], *node.output[:]]
    return bytes in set(map(type, texts))


def _escape_text(message: Message) -> None:
    def escaped(text: str | bytes) -> str:
        return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text

    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        value = getattr(message, field.name)
        if isinstance(value, bytes):
            setattr(message, field.name, escaped(value))
        elif field.type == field.TYPE_STRING:
            if not isinstance(value, str):
                value[:] = map(escaped, list(value))
        elif not isinstance(value, Message) or message.HasField(field.name):
            for part in [value] if isinstance(value, Message) else value:
                _escape_text(part)


def _check_structure(proto: ModelProto) -> None:
    """Sizes up the model as it will be with every call expanded, without expanding any."""
    functions: dict[tuple[str, str, str], FunctionProto] = {}
    for function in proto.functions:
        if functions.setdefault((function.domain, function.name, function.overload), function) != function:
            raise InvalidModelError(f"function {function.name!r} is defined twice")
    known: dict[int, _Extent] = {}

    def of_call(function: FunctionProto, callers: tuple[FunctionProto, ...]) -> _Extent:
        if any(function is caller for caller in callers):
            chain = " -> ".join(caller.name for caller in (*callers, function))
            raise InvalidModelError(f"function {function.name!r} calls itself, in the cycle {chain}")
        if id(function) not in known and len(callers) < limits.CALL_DEPTH:
            count, size, nesting, calls = of_nodes(function.node, (*callers, function))
            known[id(function)] = _Extent(count, size + function.ByteSize(), nesting, calls + 1)
        if id(function) not in known or known[id(function)].call_depth > limits.CALL_DEPTH:
            raise InvalidModelError(f"calls of functions are nested past the limit of {limits.CALL_DEPTH} deep")
        return known[id(function)]

    def of_nodes(nodes: Sequence[NodeProto], callers: tuple[FunctionProto, ...]) -> _Extent:
        count, size, nesting, calls = len(nodes), 0, 0, 0
        if count > limits.OPERATIONS:  # before going through them all
            raise limits.too_many()
        for node in nodes:
            parts = [(of_nodes(body.node, callers), 1) for body in bodies(node)]
            function = functions.get((node.domain, node.op_type, node.overload)) if functions else None
            if function:
                parts.append((of_call(function, callers), 0))
            for part, deeper in parts:
                count, size = count + part.operations, size + part.added_bytes
                nesting, calls = max(nesting, part.nesting + deeper), max(calls, part.call_depth)
        if count > limits.OPERATIONS:
            raise limits.too_many()
        if nesting > limits.NESTING:
            raise limits.too_deep()
        if size > limits.GRAPH_BYTES:
            raise InvalidModelError("with its function calls expanded, it is past the limit of 2 GiB")
        return _Extent(count, size, nesting, calls)

    of_nodes(proto.graph.node, ())
    for function in functions.values():
        of_call(function, ())
