"""Makes inputs and outputs of a model's resource variables, so that their values never have to stay in an engine.

The variables stay, since control flow may use them. Each run first sets them from the new inputs, and at its end
reads them into the new outputs.
"""

import copy
import dataclasses
from collections.abc import Iterator

from ai_edge_litert import schema_py_generated as generated

from nnsched._errors import UnsupportedError
from nnsched._model.tflite import schema
from nnsched._model.tflite.schema import Part, listed

# Their order matters, though no value passes from one to the next.
_WITH_EFFECTS = {"ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE", "READ_VARIABLE", "VAR_HANDLE"}
_Key = tuple[bytes, bytes]  # a variable's container and name


@dataclasses.dataclass(frozen=True)
class Variable:
    """`given` and `next` are tensors of the main subgraph. `reading` gives the value that the model starts it at."""

    name: str
    given: int
    next: int
    reading: Part | None


def has_effects(root: Part, main: Part) -> bool:
    kinds = (schema.kind_of(root, operator) for _, operator in schema.nested(root, main, main.operators))
    return any(kind in _WITH_EFFECTS and not domain for kind, domain in kinds)


def expose(root: Part, main: Part) -> list[Variable]:
    """Those that a run may write. The others are weights."""
    once = [operator for operator in main.operators if schema.kind_of(root, operator) == ("CALL_ONCE", "")]
    rest = [operator for operator in main.operators if operator not in once]
    started = dict(_assignments(root, main, once, {}))
    variables, before, after = [], [], []
    for key, (handle, like) in dict(_assignments(root, main, rest, {})).items():
        name = schema.text(key[1]) or "variable"
        if schema.dtype_of(like) is None:
            raise UnsupportedError(f"its variable {name!r} has the type {schema.TYPE_NAMES[like.type].lower()}")
        resource = schema.add_tensor(main, generated.TensorT([], generated.TensorType.RESOURCE), f"{name}#handle")
        given, following = (schema.add_tensor(main, _blank(like), each) for each in (name, f"{name}#next"))
        opening = copy.copy(handle)
        opening.outputs = [resource]
        reading = schema.new_operator(root, "READ_VARIABLE", [resource], [following])
        before += [opening, schema.new_operator(root, "ASSIGN_VARIABLE", [resource, given], [])]
        after.append(reading)
        first = generated.SubGraphT(main.tensors, [], [following], [*once, opening, reading])
        variables.append(Variable(name, given, following, first if key in started else None))
    main.operators = [*once, *before, *rest, *after]
    return variables


def _blank(like: Part) -> Part:
    tensor = copy.copy(like)
    tensor.buffer, tensor.isVariable, tensor.hasRank = 0, False, True
    return tensor


def _assignments(
    root: Part, subgraph: Part, operators: list[Part], handles: dict[int, Part]
) -> Iterator[tuple[_Key, tuple[Part, Part]]]:
    """Each variable that is written, with its VAR_HANDLE and the tensor. `handles` has that for some inputs."""
    for operator in operators:
        (kind, _), read, made = schema.kind_of(root, operator), listed(operator.inputs), listed(operator.outputs)
        if kind == "VAR_HANDLE":
            handles.update(dict.fromkeys(made, operator))
        elif kind == "ASSIGN_VARIABLE":
            options: Part = handles[read[0]].builtinOptions if len(read) == 2 and read[0] in handles else None
            if not hasattr(options, "container"):
                raise UnsupportedError("it writes to a variable that is picked only as it runs")
            yield (options.container or b"", options.sharedName or b""), (handles[read[0]], subgraph.tensors[read[1]])
        for body in (root.subgraphs[index] for index in schema.bodies(operator)):
            passed = zip(reversed(body.inputs), reversed(read), strict=False)  # an IF keeps its first for itself
            inner = {formal: handles[actual] for formal, actual in passed if actual in handles}
            yield from _assignments(root, body, body.operators, inner)
        if kind == "WHILE":
            handles.update({out: handles[into] for into, out in zip(read, made, strict=True) if into in handles})
