"""Walking ONNX nodes and the bodies nested in them."""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and all those in their bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested(body.node)


def reads(node: NodeProto) -> list[str]:
    """The values that a node needs from outside: its inputs, and whatever its bodies capture."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        local = {value.name for value in (*body.input, *body.initializer)}
        local.update(sparse.values.name for sparse in body.sparse_initializer)
        local.update(name for inner in body.node for name in inner.output)
        wanted = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        names += [name for name in wanted if name not in local]
    return names
