"""Reads an ONNX model into the graph view, and holds it to the rules."""

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from nnsched._errors import InvalidModelError
from nnsched._graph import Header, LoadOptions, Operation
from nnsched._model import edges
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.onnx import types, weights
from nnsched._model.onnx.model import OnnxModel, Wired, connect, wire
from nnsched._model.onnx.reading import inputs, rules
from nnsched._model.onnx.reading.functions import Inliner
from nnsched._model.onnx.reading.parse import parse
from nnsched._model.onnx.reading.scopes import Scopes
from nnsched._model.onnx.walk import nested, reads
from nnsched._model.view import AtHome


def load(
    source: bytes | memoryview, file: ModelFile, external: ExternalData | None, *, options: LoadOptions, at_home: AtHome
) -> OnnxModel:
    """Parse a model, and move its weights into `file`."""
    external = external or ExternalData(None)
    proto = parse(source, external)
    main = proto.graph
    nodes = [*main.node, *(node for function in proto.functions for node in function.node)]
    domains = set()
    for node in nested(nodes):
        if node.domain == "ai.onnx":
            node.domain = ""
        domains.add(node.domain)
    imported = _opsets(proto)
    weights.densify(main)
    named = weights.constants(main.initializer, main.node)
    used = {
        *(value.name for value in (*main.input, *main.output)),
        *(name for node in main.node for name in reads(node)),
    }
    external.expect(weights.locations(tensor for name, tensor in named.items() if name in used))
    stored = {name: weights.store(name, tensor, external, file) for name, tensor in named.items() if name in used}
    with_default = [value.name for value in main.input if value.name in stored]
    edges.check_names("overridable", options.overridable, with_default, "inputs with a default")
    defaults = {name: weights.as_array(stored.pop(name), file.view()) for name in options.overridable}
    given = inputs.read(main, stored, options.shapes)
    outputs = edges.chosen_outputs(options, dict.fromkeys(value.name for value in main.output))
    # Copies throughout: any part of a parsed message keeps all of it alive, weights included.
    declared = {
        value.name: TypeProto.FromString(value.type.SerializeToString())
        for value in (*main.value_info, *main.output)
        if types.element_type(value.type)
    }
    if options.shapes:
        inputs.forget_declared_sizes(nodes)
        for value in declared.values():
            types.forget_sizes(value)
    wired = _wire_all(proto, stored, external, file)
    graph, protos = connect(wired, [each.name for each in given], stored, outputs)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    # ONNX Runtime takes the newest version of a domain that is not imported. With no standard operation, a model may
    # still need an Identity to copy an output.
    opsets = {"": 13} | {domain: rules.newest_version(domain) for domain in domains} | imported
    model = OnnxModel(
        graph, protos, stored, opsets, given, declared, metadata, {each.name: each.type for each in given}
    )
    model.defaults, model.overridable = defaults, tuple(name for name in with_default if name not in defaults)

    checker = rules.RuleChecker(model, file.view(), at_home)
    checker.check_signatures(imported)
    model.types = types.infer([node for each in protos for node in each], given, stored, declared, model.opsets)
    checker.check_values()
    if options.shapes:
        model.declared |= {
            name: model.types[name]
            for name in outputs
            if name in model.types and types.rank(model.types[name]) is not None
        }
    # A step lacks dead nodes, which could fail, and declared shapes, which the engine trusts even if they are stale.
    read = {name for node in graph.nodes for name in node.inputs}
    hints = (value for owner in (main, *proto.functions) for value in owner.value_info if value.name not in stored)
    has_hints = any(types.rank(value.type) is not None for value in hints) or not read.isdisjoint(outputs)
    model.header = _header(model, is_as_written=len(graph.nodes) == len(wired) and not has_hints)
    return model


def _header(model: OnnxModel, *, is_as_written: bool) -> Header:
    known = {each.name: each.type for each in model.input_protos}
    known |= {name: model.declared[name] for name in model.graph.outputs if name in model.declared}
    known |= {name: model.types[value] for name, value in model.graph.outputs.items() if value in model.types}
    return Header(
        is_as_written=is_as_written,
        optionals={
            name: types.value_info(name, value.optional_type.elem_type)
            for name, value in known.items()
            if value.HasField("optional_type") and types.element_type(value)
        },
    )


def _wire_all(
    proto: ModelProto, stored: dict[str, TensorProto], external: ExternalData, file: ModelFile
) -> list[Wired]:
    """Adds the constants of functions to `stored`."""
    inliner, earlier = Inliner(proto.functions), {value.name for value in proto.graph.input} | stored.keys()
    scopes = Scopes(earlier.union(*(node.output[:] for node in proto.graph.node)))
    expanded = []
    for index, node in enumerate(proto.graph.node):
        if weights.is_constant(node):
            continue
        operation = Operation(index, node.name, node.op_type, node.domain)
        try:
            copy = NodeProto.FromString(node.SerializeToString())
            protos = inliner.expand(copy)
            is_call = len(protos) != 1 or protos[0] is not copy
            if is_call:
                for name, tensor in weights.constants((), protos).items():
                    stored[name] = weights.store(name, tensor, external, file)
            protos = [each for each in protos if not weights.is_constant(each)]
            for each in protos:
                scopes.tidy(each, earlier)
            weights.embed_nested_weights(protos, external)
        except InvalidModelError as error:
            raise InvalidModelError(f"{operation}: {error}") from None
        earlier.update(node.output[:])
        expanded.append((operation, node if is_call else copy, protos))
    return [wire(*each, stored) for each in expanded]


def _opsets(proto: ModelProto) -> dict[str, int]:
    def versions(owner: ModelProto | onnx.FunctionProto) -> dict[str, int]:
        found = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}
        for domain, version in found.items():
            if not 0 <= version < 1 << 31:
                raise InvalidModelError(f"it imports version {version} of the domain {domain or 'ai.onnx'!r}")
        return found

    opsets = versions(proto) or {"": 1}
    for function in proto.functions:
        opsets = versions(function) | opsets  # the model's own hold inside its functions too, as in ONNX Runtime
    return opsets
