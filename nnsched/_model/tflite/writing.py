"""Writes a subgraph as a TFLite model of its own, with its weights inside."""

import copy
from collections.abc import Sequence

import flatbuffers
from ai_edge_litert import schema_py_generated as generated

from nnsched._model.tflite import schema
from nnsched._model.tflite.schema import Part, listed

_ALIGNMENT = 64


def write(root: Part, subgraph: Part, names: Sequence[str] = ()) -> bytes:
    """`names` replace those of its tensors."""
    writer = _Writer(root)
    writer.add(subgraph, names)
    return writer.finish()


class _AlignedBuffer(generated.BufferT):  # type: ignore[misc]
    """Kernels read weights in place, but the generated code leaves out the alignment that the schema asks for."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        offset: int = super().Pack(builder)
        return offset


class _Numbering(dict[int, int]):
    """New indices, in the order of first use."""

    def __missing__(self, old: int) -> int:
        return self.setdefault(old, len(self))


class _Writer:
    def __init__(self, root: Part) -> None:
        self._root = root
        self._subgraphs: list[Part] = []
        self._bodies: dict[int, int] = {}
        self._codes, self._buffers = _Numbering(), _Numbering({0: 0})  # the first buffer stands for none

    def add(self, subgraph: Part, names: Sequence[str] = ()) -> int:
        """With only the tensors that it uses, and the subgraphs that it runs. Returns its index."""
        number, tensors = len(self._subgraphs), _Numbering()
        new = generated.SubGraphT(name=subgraph.name, tensors=[])
        self._subgraphs.append(new)
        new.inputs, new.outputs = ([tensors[index] for index in each] for each in (subgraph.inputs, subgraph.outputs))
        new.operators = [self._operator(operator, tensors) for operator in subgraph.operators]
        while len(new.tensors) < len(tensors):  # a tensor may name others
            for index in list(tensors)[len(new.tensors) :]:
                tensor = self._tensor(subgraph.tensors[index], tensors)
                new.tensors.append(tensor)
                tensor.name = names[index] if names else tensor.name
        return number

    def finish(self) -> bytes:
        root = self._root
        buffers = [generated.BufferT(), *(_AlignedBuffer(root.buffers[index].data) for index in self._buffers if index)]
        model = generated.ModelT(root.version, [root.operatorCodes[index] for index in self._codes], self._subgraphs)
        model.buffers = buffers
        builder = flatbuffers.Builder(sum(len(buffer.data) for buffer in buffers[1:]) * 101 // 100 + (1 << 16))
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(memoryview(builder.Bytes)[builder.Head() :])

    def _tensor(self, old: Part, tensors: _Numbering) -> Part:
        new = copy.copy(old)
        new.buffer = 0 if schema.data_of(self._root, old) is None else self._buffers[old.buffer]
        if isinstance(old.quantization and old.quantization.details, generated.BlockwiseQuantizationT):
            new.quantization = copy.deepcopy(old.quantization)
            blocks = new.quantization.details
            blocks.scales, blocks.zeroPoints = (tensors[i] if i >= 0 else i for i in (blocks.scales, blocks.zeroPoints))
        return new

    def _operator(self, old: Part, tensors: _Numbering) -> Part:
        new = copy.copy(old)
        new.opcodeIndex, new.debugMetadataIndex = self._codes[old.opcodeIndex], -1
        new.largeCustomOptionsOffset = new.largeCustomOptionsSize = 0
        for field in "inputs", "outputs", "intermediates":
            setattr(new, field, [-1 if index == -1 else tensors[index] for index in listed(getattr(old, field))])
        new.builtinOptions, new.builtinOptions2 = copy.copy(old.builtinOptions), copy.copy(old.builtinOptions2)
        for options in new.builtinOptions, new.builtinOptions2:
            for field in schema.subgraph_fields(options):
                value = getattr(options, field)
                setattr(
                    options, field, self._body(value) if isinstance(value, int) else [*map(self._body, listed(value))]
                )
        return new

    def _body(self, index: int) -> int:
        if index not in self._bodies:
            self._bodies[index] = self.add(self._root.subgraphs[index])
        return self._bodies[index]
