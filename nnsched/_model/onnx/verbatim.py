"""An ONNX model as it was written, for a session whose results must keep every bit.

A step is stamped with the lowest opset, and lacks dead nodes and declared shapes. Each of those can change what ONNX
Runtime fuses, and so how it rounds. Here only the weights move, so that workers can share them.
"""

from collections.abc import Iterator

from google.protobuf.message import Message
from onnx import NodeProto, TensorProto

from nnsched._errors import UnsupportedError
from nnsched._graph import Header, LoadOptions
from nnsched._model import edges
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.onnx import types, weights
from nnsched._model.onnx.reading.parse import parse
from nnsched._model.onnx.walk import nested
from nnsched._model.whole import SEEDED, WholeView, of_any_shape

_DRAWING = "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"


class VerbatimView(WholeView):
    format = "onnx"

    def __init__(
        self, source: bytes | memoryview, file: ModelFile, external: ExternalData, options: LoadOptions
    ) -> None:
        proto = parse(source, external)
        main = proto.graph
        nodes = list(nested([*main.node, *(node for function in proto.functions for node in function.node)]))
        drawing = list(filter(_draws, nodes))
        if any(attribute.name == "seed" for node in drawing for attribute in node.attribute):
            raise UnsupportedError(SEEDED)

        named = weights.constants(main.initializer, ())
        external.expect(weights.locations(_tensors(proto)))
        stored = {name: weights.store(name, tensor, external, file) for name, tensor in named.items()}
        del main.initializer[:]
        # No other path may be left in the graph, or a worker would open it.
        for tensor in _tensors(proto):
            if tensor.data_location == TensorProto.EXTERNAL:
                weights.embed(tensor.name, tensor, external)
        main.initializer.extend(stored.values())

        with_default = [value.name for value in main.input if value.name in stored]
        edges.check_names("overridable", options.overridable, with_default, "inputs with a default")
        self.defaults = {name: weights.as_array(stored[name], file.view()) for name in options.overridable}
        self.overridable = tuple(name for name in with_default if name not in self.defaults)
        self.metadata, self.header = {}, Header(is_random=bool(drawing), is_as_written=True)
        constant = {*self.overridable, *(each.values.name for each in main.sparse_initializer)}
        inputs = {value.name: value.type for value in main.input if value.name not in constant}
        outputs = {value.name: value.type for value in main.output}
        untyped = [name for name, value in (inputs | outputs).items() if not types.element_type(value)]
        if untyped:
            raise UnsupportedError(f"its file declares no type for {untyped[0]!r}")
        graph = proto.SerializeToString()
        super().__init__(
            graph,
            # It is for the engine to judge shapes.
            [of_any_shape(types.value_info(name, value)) for name, value in inputs.items()],
            [of_any_shape(types.value_info(name, value)) for name, value in outputs.items()],
            size=len(graph) + len(file.view()),
            has_loop=any(node.op_type == "Loop" for node in nodes),
        )


def _draws(node: NodeProto) -> bool:
    may_train = node.op_type.endswith("Dropout") and len(node.input) > 2
    return node.op_type in _DRAWING or may_train


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: in attributes, bodies, functions and sparse tensors too."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE and field.message_type.name != "ValueInfoProto":
            for part in [value] if isinstance(value, Message) else value:
                yield from [part] if isinstance(part, TensorProto) else _tensors(part)
