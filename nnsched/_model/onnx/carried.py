"""The shapes of the values that a Loop carries, which onnx leaves unknown because they may change.

Assume that each keeps its first shape, infer the body, and forget whatever turns out to change, until nothing does.
"""

from collections.abc import Callable, Iterator

from onnx import GraphProto, NodeProto, TypeProto, ValueInfoProto

from nnsched._model.onnx.walk import bodies, is_standard, nested

Types = dict[str, TypeProto]
_Sizes = tuple[int | None, ...] | None
_MOST_PASSES = 24


def settle_loops(graph: GraphProto, infer: Callable[[], Types]) -> Types:
    """`infer` works on `graph`, which this changes. The shapes that bodies declare are as stale as any, and go."""
    loops = list(_loops(graph))
    counters = [(value, _sizes(value.type)) for _, node in loops for value in bodies(node)[0].input[:2]]
    for body in (body for node in nested(graph.node) for body in bodies(node)):
        for value in (*body.input, *body.value_info, *body.output):
            _declare(value, None)
    for value, declared in counters:
        _declare(value, (1,) if declared else ())

    assumed: dict[str, _Sizes] = {}
    for passes in range(_MOST_PASSES + 1):
        known = infer()
        seeds, changes = {}, {}
        for _, node in loops:
            (body,) = bodies(node)
            for first, value, last in zip(node.input[2:], body.input[2:], body.output[1:], strict=False):
                start, end = _sizes(known.get(first)), _sizes(known.get(last.name))
                if value.name not in assumed:
                    if start is not None:
                        seeds[value.name] = start
                    continue
                joined = _join(assumed[value.name], start, end)
                if joined != assumed[value.name]:
                    changes[value.name] = joined
        # A result may be unknown only because an inner loop has no assumption yet. So those come first.
        update = seeds or changes
        if not update or passes == _MOST_PASSES:
            break
        assumed |= update if passes + 1 < _MOST_PASSES else dict.fromkeys(assumed)
        for owner, node in loops:
            for value, result in zip(bodies(node)[0].input[2:], node.output, strict=False):
                if value.name in assumed and result in known:
                    for each in value, _entry(owner, result):
                        each.type.CopyFrom(known[result])
                        _declare(each, assumed[value.name])
    return known


def _loops(graph: GraphProto) -> Iterator[tuple[GraphProto, NodeProto]]:
    for node in graph.node:
        if is_standard(node, "Loop"):
            yield graph, node
        for body in bodies(node):
            yield from _loops(body)


def _entry(graph: GraphProto, name: str) -> ValueInfoProto:
    found: list[ValueInfoProto] = [value for value in (*graph.output, *graph.value_info) if value.name == name]
    return (found or [graph.value_info.add(name=name)])[0]


def _sizes(value: TypeProto | None) -> _Sizes:
    if value is None or not value.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in value.tensor_type.shape.dim)


def _join(*shapes: _Sizes) -> _Sizes:
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len(set(map(len, ranked))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*ranked, strict=True))


def _declare(value: ValueInfoProto, sizes: _Sizes) -> None:
    if value.type.HasField("tensor_type"):
        value.type.tensor_type.ClearField("shape")
        if sizes is not None:
            value.type.tensor_type.shape.SetInParent()
            for size in sizes:
                value.type.tensor_type.shape.dim.add(dim_value=size)
