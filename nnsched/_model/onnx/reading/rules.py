"""What each operation must satisfy. Dead operations are exempt, since nothing runs them.

onnx is stricter than ONNX Runtime, and it is the engine that exporters test with. So where a rule about attributes,
shapes, scales, zero points or the bodies of control flow is broken, the engine has the last word: if it loads the
model, the fault is only noted, and costs at most the knowledge of a shape. Wrong element types are always refused.

Unsorted nodes, missing names, stale shapes and initializers that are listed as inputs break no rule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper
from onnx.defs import OpSchema

from nnsched._errors import InvalidModelError
from nnsched._model import limits
from nnsched._model.onnx import quantisation, signatures, types, weights
from nnsched._model.onnx.cut import Cutter
from nnsched._model.onnx.faults import CertainFaultError
from nnsched._model.onnx.model import OnnxModel
from nnsched._model.onnx.stamp import schema_at
from nnsched._model.onnx.walk import bodies, nested
from nnsched._model.view import AtHome

_NEWEST = onnx.defs.onnx_opset_version()
# ONNX Runtime defines these in the standard domain, or from an earlier opset than ONNX does, and exporters use them.
_UNOFFICIAL = {
    *("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "LayerNormalization"),
    *("MeanVarianceNormalization", "MemcpyFromHost", "MemcpyToHost", "ParametricSoftplus", "Scale", "ScaledTanh"),
    *("SimplifiedLayerNormalization", "ThresholdedRelu"),
}
_ENGINES_DOMAINS = {"", "ai.onnx.ml", "com.microsoft"}


def newest_version(domain: str) -> int:
    return int(onnx.defs.C.schema_version_map().get(domain, (1, 1))[1])


class RuleChecker:
    def __init__(self, model: OnnxModel, file: memoryview, at_home: AtHome) -> None:
        self._model, self._file, self._at_home = model, file, at_home

    def check_signatures(self, imported: Mapping[str, int]) -> None:
        """What can be judged without types."""
        model, context = self._model, onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, model.opsets

        def check(node: NodeProto, inner: bool) -> None:
            schema = _schema(node, model)
            if schema is None:
                unofficial = node.op_type in _UNOFFICIAL or node.op_type.endswith("_TRT")
                if not node.domain and model.opsets[""] <= _NEWEST and not unofficial:
                    raise InvalidModelError(f"opset {model.opsets['']} of ONNX has no such operation")
            elif not schema.deprecated:
                try:
                    onnx.checker.check_node(_without_bodies(node) if bodies(node) else node, context)
                except onnx.checker.ValidationError as error:
                    raise InvalidModelError(" ".join(str(error).split())) from None
                signatures.check_counts(node)
            if node.domain not in imported:
                domain = node.domain or "ai.onnx"
                raise InvalidModelError(f"it is of the domain {domain!r}, which the model does not import")

        self._for_each(check, lambda: self._is_loaded)

    def check_values(self) -> None:
        """What takes the types, and the values of constants."""
        model = self._model
        known, constants = model.types, dict(model.weights)
        domains = set()
        for node in nested(proto for protos in model.protos for proto in protos):
            domains.add(node.domain)
            for body in bodies(node):
                constants |= weights.constants(body.initializer, body.node)
        names = {name: types.type_name(value) for name, value in known.items()}
        sound: set[object] = set()

        def check_types(node: NodeProto, inner: bool) -> None:
            inputs, outputs = node.input[:], node.output[:]
            for name in outputs:
                if name in known and not inner:
                    check_size(f"its result {name!r}", known[name])
            key = node.op_type, node.domain, tuple(map(names.get, inputs)), tuple(map(names.get, outputs))
            schema = None if key in sound else _schema(node, model)
            if schema:
                _check_types(node, schema, names)
            sound.add(key)

        def constant(name: str) -> NDArray[Any] | None:
            return weights.as_array(constants[name], self._file) if name in constants else None

        def check(node: NodeProto, inner: bool) -> None:
            schema = _schema(node, model)
            if schema is None:
                return
            if bodies(node):
                signatures.check_types(node, known)
            elif not inner:  # a branch may be written for other shapes, and never be taken with these
                _check_shapes(node, schema, model)
            quantisation.check(node, known, constant)

        self._for_each(check_types, lambda: False)  # the engine goes by the same schemas
        # With custom operations it cannot be asked yet. Each device will be, about each operation.
        self._for_each(check, lambda: not domains <= _ENGINES_DOMAINS or self._is_loaded)

    @functools.cached_property
    def _is_loaded(self) -> bool:
        try:
            self._at_home(Cutter(self._model, self._file).whole_untyped())
        except Exception:  # its errors share no other base
            return False
        return True

    def _for_each(self, check: Callable[[NodeProto, bool], None], is_pardoned: Callable[[], bool]) -> None:
        """`check` also gets whether the node is in a body."""
        model = self._model
        for position, (node, protos) in enumerate(zip(model.graph.nodes, model.protos, strict=True)):
            if node.implicit:  # a copy that nnsched has added
                continue
            for outer in protos:
                for proto in nested([outer]):
                    try:
                        check(proto, proto is not outer)
                    except InvalidModelError as error:
                        own = proto is outer and proto.op_type == node.operation.type
                        named = f"{proto.op_type} {proto.name!r}" if proto.name else proto.op_type
                        inside = "" if own else f"{named} in "
                        text = f"{inside}{node.operation}: {error}"
                        if (isinstance(error, CertainFaultError) and proto is outer) or not is_pardoned():
                            raise InvalidModelError(text) from None
                        model.notes.setdefault(position, text)


def check_size(subject: str, value: TypeProto) -> None:
    sizes = [dim.dim_value for dim in value.tensor_type.shape.dim[:]]
    limits.check_tensor(subject, sizes, helper.tensor_dtype_to_np_dtype(types.element_type(value)).itemsize)


def _schema(node: NodeProto, model: OnnxModel) -> OpSchema | None:
    """None also for an opset newer than this onnx, which may have changed any operation."""
    version = model.opsets[node.domain]
    return schema_at(node.op_type, node.domain, version) if node.domain or version <= _NEWEST else None


def _without_bodies(node: NodeProto) -> NodeProto:
    """The checker would want the values that they capture."""
    bare = NodeProto(op_type=node.op_type, domain=node.domain, name=node.name, input=node.input, output=node.output)
    for attribute in node.attribute:
        is_body = attribute.type == AttributeProto.GRAPH
        bare.attribute.append(helper.make_attribute(attribute.name, GraphProto(name="body")) if is_body else attribute)
    return bare


def _formals(node: NodeProto, schema: OpSchema) -> Iterator[tuple[str, OpSchema.FormalParameter]]:
    for names, formals in (node.input, schema.inputs), (node.output, schema.outputs):
        yield from ((name, formals[min(position, len(formals) - 1)]) for position, name in enumerate(names) if formals)


def _check_types(node: NodeProto, schema: OpSchema, names: Mapping[str, str]) -> None:
    bound: dict[str, str] = {}
    for name, formal in _formals(node, schema):
        if name not in names:
            continue
        if names[name] not in formal.types:
            allowed = ", ".join(sorted(formal.types))
            raise InvalidModelError(
                f"{name!r} has the type {names[name]}; as {formal.name} it must be one of {allowed}"
            )
        other = bound.setdefault(formal.type_str, name) if formal.is_homogeneous else name
        if names[other] != names[name]:
            raise InvalidModelError(f"{other!r} and {name!r} must have one type, not {names[other]} and {names[name]}")


def _check_shapes(node: NodeProto, schema: OpSchema, model: OnnxModel) -> None:
    """Inference over the whole graph passes over a fault in silence, and leaves the results without a shape."""
    known = model.types
    if all(name in known and types.rank(known[name]) is not None for name in node.output[:] if name):
        return
    inputs = [name for name in node.input if name]
    if any(name not in known or types.rank(known[name]) is None for name in inputs):
        return
    data = {name: model.weights[name] for name in inputs if name in model.weights}
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in data.values()):
        data = {}
    imports = [helper.make_opsetid(*each) for each in model.opsets.items()]
    try:
        with contextlib.suppress(onnx.checker.ValidationError):
            given = {name: known[name] for name in inputs}
            results = onnx.shape_inference.infer_node_outputs(schema, node, given, data, None, imports)
            for name, value in results.items():
                if name in known and types.element_type(value) not in (0, types.element_type(known[name])):
                    stated, real = types.type_name(known[name]), types.type_name(value)
                    raise CertainFaultError(f"its result {name!r} is declared as {stated}, but is {real}")
    except onnx.shape_inference.InferenceError as error:
        shapes = ", ".join(f"{name!r} {types.value_info(name, known[name]).shape}" for name in inputs)
        raise InvalidModelError(f"it cannot take the shapes of {shapes}: {' '.join(str(error).split())}") from None
