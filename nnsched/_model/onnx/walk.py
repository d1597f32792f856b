"""Walking ONNX nodes and the bodies nested in them.

A loop over a repeated field ends with an exception, which is slow. So code that sees every node takes a slice.
"""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

_BODY_TYPES = AttributeProto.GRAPH, AttributeProto.GRAPHS


def named_bodies(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """Each with the name of its attribute."""
    for attribute in node.attribute[:]:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from ((attribute.name, body) for body in attribute.graphs)


def bodies(node: NodeProto) -> list[GraphProto]:
    for attribute in node.attribute[:]:  # few have any, and this is called for each node many times
        if attribute.type in _BODY_TYPES:
            return [body for _, body in named_bodies(node)]
    return []


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and all those in their bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested(body.node)


def reads(node: NodeProto) -> list[str]:
    """The values that a node needs from outside: its inputs, and whatever its bodies capture."""
    names = [name for name in node.input[:] if name]
    for body in bodies(node):
        local = {value.name for value in (*body.input, *body.initializer)}
        local.update(sparse.values.name for sparse in body.sparse_initializer)
        local.update(name for inner in body.node for name in inner.output)
        wanted = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        names += [name for name in wanted if name not in local]
    return names


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and not node.domain
