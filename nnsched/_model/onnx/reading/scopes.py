"""Tidies subgraphs: their nodes in order, and every value's name unique in the whole model.

Two branches often use one name for values of different types. After this, one table of types serves all graphs.
"""

import collections
import itertools
from collections.abc import Container, Iterable

from onnx import GraphProto, NodeProto

from nnsched._errors import InvalidModelError
from nnsched._graph import Node, Operation
from nnsched._model.onnx.walk import named_bodies, reads
from nnsched._model.onnx.weights import densify
from nnsched._model.order import needed_in_order

_Names = collections.ChainMap[str, str]  # from a name in the file to the one that it has now


class Scopes:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are those of the main graph."""
        self._taken = set(names)
        self._numbers = itertools.count()

    def tidy(self, node: NodeProto, earlier: Container[str]) -> None:
        """`earlier` has the values that exist before this node, which its bodies may not write again."""
        self._tidy_node(node, collections.ChainMap(), [earlier])

    def _tidy_node(self, node: NodeProto, names: _Names, earlier: list[Container[str]]) -> None:
        for attribute, body in named_bodies(node):
            try:
                self._tidy_body(body, names, earlier)
            except InvalidModelError as error:
                raise InvalidModelError(f"in the {attribute} of {node.op_type}, {error}") from None

    def _tidy_body(self, body: GraphProto, outer: _Names, earlier: list[Container[str]]) -> None:
        densify(body)
        body.name = body.name or "body"
        given = {value.name for value in (*body.input, *body.initializer)}
        local = given | {name for node in body.node for name in node.output if name}
        nodes = []
        for index, node in enumerate(body.node):
            inputs, outputs = tuple(name for name in reads(node) if name in local), tuple(filter(None, node.output))
            nodes.append(Node(Operation(index, node.name, node.op_type, node.domain), inputs, outputs))
            again = [name for name in outputs if any(name in scope for scope in earlier)]
            if again:
                raise InvalidModelError(
                    f"value {again[0]!r} is written twice, the second time by {nodes[-1].operation}"
                )
        order = needed_in_order(nodes, given, {value.name for value in body.output} & (local - given))
        if order != list(range(len(nodes))):
            kept = [NodeProto.FromString(body.node[position].SerializeToString()) for position in order]
            del body.node[:]
            body.node.extend(kept)

        names = outer.new_child({name: self._claim(name) for name in sorted(local)})
        for node in body.node:
            self._tidy_node(node, names, [*earlier, given])
            given.update(filter(None, node.output))
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in (*body.input, *body.output, *body.value_info, *body.initializer):
            value.name = names.get(value.name, value.name)

    def _claim(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            unique = f"{name}#{next(self._numbers)}"
        self._taken.add(unique)
        return unique
