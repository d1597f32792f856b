"""The lowest opset and IR version that keep a step's meaning.

Engines refuse a model by its stamp, even if nothing in it has changed for years. With the lowest one, a model that was
saved by a newer onnx runs on an older engine unless it really uses something new.
"""

import functools
from collections.abc import Iterable, Mapping

import onnx
from onnx import NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from nnsched._model.onnx import types
from nnsched._model.onnx.walk import bodies, nested

# ONNX Runtime vouches for nothing older.
_OLDEST_OPSET = 7
# An engine that does not say otherwise knows the revisions up to here, so nothing is gained by older ones.
_SETTLED_OPSET = 21
# Later revisions of If, Loop and Scan only add types.
_SETTLED_CONTROL_FLOW = 11
# Before this, every initializer had to be an input too.
_OLDEST_IR_VERSION = 4
# The first element type that each added. By number, since an older onnx lacks their names.
_IR_VERSION_OF_TYPES = (
    (27, 14),  # FLOAT6E2M3
    (25, 13),  # UINT2
    (24, 12),  # FLOAT8E8M0
    (23, 11),  # FLOAT4E2M1
    (21, 10),  # UINT4
    (17, 9),  # FLOAT8E4M3FN
)


@functools.cache
def schema_at(op_type: str, domain: str, version: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def lowest_opsets(
    nodes: Iterable[NodeProto], opsets: Mapping[str, int], known: Mapping[str, TypeProto], ceiling: int | None = None
) -> dict[str, int]:
    """For each domain that the nodes use, the lowest version that means what `opsets` means.

    `ceiling` is the newest standard opset that the engine knows, if that may be a reason to look further back.
    """
    settled = min(ceiling or _SETTLED_OPSET, _SETTLED_OPSET)
    lowest = {"": min(opsets[""], _OLDEST_OPSET, settled)}
    for node in nested(nodes):
        lowest[node.domain] = max(lowest.get(node.domain, 1), lowest_version(node, opsets[node.domain], known, settled))
    return lowest


def lowest_version(node: NodeProto, version: int, known: Mapping[str, TypeProto], settled: int = _SETTLED_OPSET) -> int:
    """For this node alone, without its bodies."""
    schema = schema_at(node.op_type, node.domain, version)
    # An opset newer than this onnx may have changed any operation.
    if schema is None or (not node.domain and version > onnx.defs.onnx_opset_version()):
        return version
    while schema.since_version > settled and (older := _older_equivalent(node, schema, known)):
        schema = older
    return schema.since_version


def lowest_ir_version(opsets: Mapping[str, int], element_types: Iterable[int]) -> int:
    newest_type = max(element_types, default=0)
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    by_type = next((version for first, version in _IR_VERSION_OF_TYPES if newest_type >= first), _OLDEST_IR_VERSION)
    return max(by_type, helper.find_min_ir_version_for(imports, ignore_unknown=True))


def _older_equivalent(node: NodeProto, schema: OpSchema, known: Mapping[str, TypeProto]) -> OpSchema | None:
    """The revision before `schema`, if this node uses nothing that was added since."""
    if node.domain or (bodies(node) and schema.since_version <= _SETTLED_CONTROL_FLOW):
        return None
    older = schema_at(node.op_type, "", schema.since_version - 1)
    if older is None or older.deprecated or any(name not in known for name in (*node.input, *node.output) if name):
        return None
    if any(attribute.name not in older.attributes for attribute in node.attribute):
        return None
    for names, formals in (node.input, older.inputs), (node.output, older.outputs):
        for position, name in enumerate(names):
            if name and not (
                formals and types.type_name(known[name]) in formals[min(position, len(formals) - 1)].types
            ):
                return None
    if bodies(node) or _converts_unchanged(_anonymous_graph(node, known), schema.since_version):
        return older
    return None


def _anonymous_graph(node: NodeProto, known: Mapping[str, TypeProto]) -> bytes:
    """The node alone, with its values and free sizes numbered, so that nodes that are alike give the same bytes."""
    numbers = {name: str(place) for place, name in enumerate(dict.fromkeys((*node.input, *node.output))) if name}
    inputs, outputs = ([numbers.get(name, "") for name in names] for names in (node.input, node.output))
    graph = helper.make_graph([helper.make_node(node.op_type, inputs, outputs)], "revision", [], [])
    graph.node[0].attribute.extend(node.attribute)
    sizes: dict[str, str] = {}
    for name, number in numbers.items():
        value = (graph.input if name in node.input else graph.output).add(name=number, type=known[name])
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:
                axis.dim_param = sizes.setdefault(axis.dim_param, f"size {len(sizes)}")
    serialised: bytes = graph.SerializeToString()
    return serialised


@functools.lru_cache(maxsize=1024)  # each conversion takes milliseconds, and a model repeats its nodes
def _converts_unchanged(serialised: bytes, version: int) -> bool:
    """Schemas do not say what changed in meaning. onnx's version converter knows."""
    graph = onnx.GraphProto.FromString(serialised)
    (node,) = graph.node
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
    try:
        converted = onnx.version_converter.convert_version(model, version - 1).graph.node
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return False
    return [_meaning(each) for each in converted] == [_meaning(node)]


def _meaning(node: NodeProto) -> object:
    return node.op_type, list(node.input), {a.name: helper.get_attribute_value(a) for a in node.attribute}
