"""An .ort file, as the planner sees it."""

from onnx import ValueInfoProto, numpy_helper

from nnsched._errors import InvalidRequestError, UnsupportedError
from nnsched._graph import Header, LoadOptions, ValueInfo, format_shape
from nnsched._model import edges
from nnsched._model.onnx import types
from nnsched._model.onnx.reading.inputs import reshape
from nnsched._model.ort import interface
from nnsched._model.whole import SEEDED, WholeView, of_any_shape

# As the file spells these types of operation, and that attribute.
_LOOP, _SEED = b"\x04\0\0\0Loop\0", b"\x04\0\0\0seed\0"
_DRAWING = b"\0\0\0RandomNormal", b"\0\0\0RandomUniform", b"\0\0\0Multinomial\0", b"\0\0\0Dropout\0"
_ADVICE = "pass the .onnx file that it was made from"


class OrtView(WholeView):
    format = "ort"

    def __init__(self, source: bytes, options: LoadOptions) -> None:
        found = interface.read(source)
        edges.check_names("overridable", options.overridable, found.defaults, "inputs with a default")
        self.defaults = {name: numpy_helper.to_array(found.defaults[name]) for name in options.overridable}
        self.overridable = tuple(name for name in found.defaults if name not in self.defaults)
        names = [name for name in found.inputs if name not in self.overridable]
        edges.check_names("shapes", options.shapes, names, "inputs")
        inputs = [_input(ValueInfoProto(name=name, type=found.inputs[name]), options) for name in names]
        outputs = [types.value_info(name, found.outputs[name]) for name in edges.chosen_outputs(options, found.outputs)]
        self.metadata = found.metadata
        self.header = Header(is_random=any(each in source for each in _DRAWING))
        if options.verbatim:
            inputs = list(map(of_any_shape, inputs))
            if self.header.is_random and _SEED in source:
                raise UnsupportedError(SEEDED)
        super().__init__(source, inputs, outputs, size=len(source), has_loop=_LOOP in source)

    def values_by_rows(self, *, reduced_precision: bool) -> set[str]:
        raise InvalidRequestError(f"requests to an .ort file are not batched; leave max_batch at 1, or {_ADVICE}")


def _input(value: ValueInfoProto, options: LoadOptions) -> ValueInfo:
    declared = types.value_info(value.name, value.type)
    sizes = options.shapes.get(value.name)
    if sizes is None:
        return declared
    reshape(value, sizes)
    if any(isinstance(old, int) and old != new for old, new in zip(declared.shape or (), sizes, strict=False)):
        raise InvalidRequestError(
            f"input {value.name!r} has the shape {format_shape(declared.shape)}, "
            f"and the fixed sizes of an .ort file cannot be changed; {_ADVICE}"
        )
    return types.value_info(value.name, value.type)
