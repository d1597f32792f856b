"""Makes nodes of a TFLite model's operators.

An operator changes a variable tensor in place. Here each such change gives a new value, with a name of its own, and
the first is an input. All those names stand for the one tensor, which a step then lists as an input and an output.
"""

import copy
import math
from typing import Literal

from ai_edge_litert import schema_py_generated as generated

from nnsched._graph import Node, Operation
from nnsched._model.tflite import schema
from nnsched._model.tflite.schema import Part, listed

RANDOM = {"MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "STABLEHLO_RNG_BIT_GENERATOR"}
_RESHAPES = {"EXPAND_DIMS", "RESHAPE", "SHAPE", "SQUEEZE"}
# Engines take float16 and sparse weights only if they see these beside the reader. So they count as part of a weight.
_DECODERS = {"DENSIFY", "DEQUANTIZE"}
_WHOLE = Operation(0, "", "MODEL", "")


class Wiring:
    def __init__(self, root: Part, main: Part, names: list[str]) -> None:
        self._root, self._main, self._names = root, main, names
        self.nodes: list[Node] = []
        self.operators: list[list[Part]] = []
        self.aliases: dict[str, int] = {}  # the later names of variable tensors
        self.latest: dict[int, str] = {}  # for each of those that an operator takes
        self._results: set[int] = set()
        written = {index for operator in main.operators for index in listed(operator.outputs)}.union(main.inputs)
        unwritten = [(index, tensor) for index, tensor in enumerate(main.tensors) if index not in written]
        self._variables = {index for index, tensor in unwritten if tensor.isVariable and schema.dtype_of(tensor)}
        self.weights: dict[int, list[Part]] = {  # with the operators that decode each
            index: []
            for index, tensor in unwritten
            if schema.data_of(root, tensor) is not None or tensor.isVariable or not math.prod(listed(tensor.shape))
        }
        self._last_writer: dict[int, int] = {}
        for index, operator in enumerate(main.operators):
            kind, domain = schema.kind_of(root, operator)
            read, made = listed(operator.inputs), listed(operator.outputs)
            is_decoder = kind in _DECODERS and not domain and len(read) == len(made) == 1
            if is_decoder and read[0] in self.weights and read[0] not in self._variables:
                self.weights[made[0]] = [*self.weights[read[0]], operator]
            else:
                self._add(Operation(index, names[made[0]] if made else "", kind, domain), [operator])

    def result(self, name: str, index: int) -> str:
        """Each must be memory of its own, even if the graph hands back an input, a weight, or one value twice."""
        main = self._main
        if index in self.latest:  # a copy by an operator could be made before the variable is written
            position = self._last_writer[index]
            node = self.nodes[position]
            alias = self._alias(index)
            outputs = (*node.outputs, alias)
            self.nodes[position] = Node(node.operation, node.inputs, outputs, node.role, is_seeded=node.is_seeded)
            return alias
        if index in self._results or index in self.weights or index in main.inputs:
            self._variables.discard(index)
            source, rank = index, len(listed(main.tensors[index].shape))
            shape = self._add_tensor(generated.TensorT([rank], generated.TensorType.INT32), f"{name}#shape")
            twin = copy.copy(main.tensors[source])
            twin.buffer, twin.isVariable = 0, False
            index = self._add_tensor(twin, f"{name}#output")
            measure = schema.new_operator(self._root, "SHAPE", [source], [shape])
            measure.builtinOptionsType = generated.BuiltinOptions.ShapeOptions
            measure.builtinOptions = generated.ShapeOptionsT(generated.TensorType.INT32)
            operation = Operation(len(main.operators) + len(self._results), name, "RESHAPE", "")
            copying = schema.new_operator(self._root, "RESHAPE", [source, shape], [index])
            self._add(operation, [measure, copying], implicit=True)
        self._results.add(index)
        return self._names[index]

    def join(self, inputs: list[str], outputs: list[str]) -> None:
        """All the nodes become one, which keeps its operators in order."""
        operators = {id(operator): operator for each in self.operators for operator in each}
        role: Literal["compute", "random"] = (
            "random" if any(node.role == "random" for node in self.nodes) else "compute"
        )
        whole = Node(_WHOLE, tuple(inputs), tuple(outputs), role, is_seeded=any(node.is_seeded for node in self.nodes))
        self.nodes, self.operators = [whole], [list(operators.values())]

    def _add(self, operation: Operation, own: list[Part], *, implicit: bool = False) -> None:
        read = dict.fromkeys(index for index in listed(own[0].inputs) if index != -1)
        inputs = [self._names[index] for index in read if index not in self.weights]
        outputs = [self._names[index] for index in listed(own[-1].outputs)]
        for index in (index for index in read if index in self._variables):
            inputs.append(self.latest.get(index, self._names[index]))
            self.latest[index], self._last_writer[index] = self._alias(index), len(self.nodes)
            outputs.append(self.latest[index])
        role: Literal["compute", "reshape", "random"] = "reshape" if operation.type in _RESHAPES else "compute"
        inner = [schema.kind_of(self._root, each) for _, each in schema.nested(self._root, self._main, own)]
        if any(domain or kind in RANDOM for kind, domain in inner):
            role = "random"
        is_seeded = any(kind in RANDOM for kind, _ in inner)  # converters give nearly all of them a seed
        self.nodes.append(Node(operation, tuple(inputs), tuple(outputs), role, implicit, is_seeded))
        self.operators.append([*(decoder for index in read for decoder in self.weights.get(index, ())), *own])

    def _alias(self, index: int) -> str:
        name = f"{self._names[index]}#value{len(self.aliases)}"
        self.aliases[name] = index
        return name

    def _add_tensor(self, tensor: Part, name: str) -> int:
        self._names.append(name)
        return schema.add_tensor(self._main, tensor, name)
