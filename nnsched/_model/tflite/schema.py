"""Small facts about the objects of TFLite's schema."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as generated

Part = Any  # an object of the generated schema, which has no annotations
CUSTOM = "custom"  # the domain of operations that are not built in


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int) and name.isupper()}


_OPERATORS, TYPE_NAMES = _names(generated.BuiltinOperator), _names(generated.TensorType)
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
_SPELLINGS = {"STRING": object, "BFLOAT16": ml_dtypes.bfloat16}
_DTYPES = {
    code: np.dtype(_SPELLINGS.get(name, name.lower()))
    for code, name in TYPE_NAMES.items()
    if name in _SPELLINGS or (name.lower() in np.sctypeDict and name not in _PACKED_BITS)
}


def dtype_of(tensor: Part) -> np.dtype[Any] | None:
    """None for what cannot pass between steps: packed bits, resources and variants."""
    return _DTYPES.get(tensor.type)


def bits_of(tensor: Part) -> int | None:
    """Those of one element, if all have as many."""
    dtype = dtype_of(tensor)
    return _PACKED_BITS.get(TYPE_NAMES[tensor.type]) if dtype is None else None if dtype == "O" else 8 * dtype.itemsize


def listed(vector: Any) -> list[Any]:
    """A vector is None if it is absent, and an ndarray if it holds numbers."""
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def kind_of(model: Part, operator: Part) -> tuple[str, str]:
    """Its type and domain."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)  # old files have only the second
    if number == generated.BuiltinOperator.CUSTOM:
        return text(code.customCode), CUSTOM
    return _OPERATORS.get(number, f"BUILTIN_{number}"), ""


def data_of(model: Part, tensor: Part) -> Any:
    """The bytes of a constant, or None."""
    data = model.buffers[tensor.buffer].data if tensor.buffer else None
    return data if data is not None and len(data) else None


def scales_of(tensor: Part) -> list[float]:
    """Empty unless it is quantised. Converters also leave scales on floats, where they mean nothing."""
    is_integer = "INT" in TYPE_NAMES[tensor.type]
    return listed(tensor.quantization.scale) if is_integer and tensor.quantization else []


def tensors_of(operator: Part) -> list[int]:
    """An omitted input has the index -1."""
    every = (*listed(operator.inputs), *listed(operator.outputs), *listed(operator.intermediates))
    return [index for index in every if index != -1]


def subgraph_fields(options: Part) -> list[str]:
    return [field for field in (vars(options) if options else ()) if "subgraph" in field.lower()]


def bodies(operator: Part) -> list[int]:
    """The indices of the subgraphs that it runs."""
    options = operator.builtinOptions, operator.builtinOptions2
    found = (getattr(each, field) for each in options for field in subgraph_fields(each))
    return [index for value in found for index in ([value] if isinstance(value, int) else listed(value))]


def nested(model: Part, subgraph: Part, operators: list[Part]) -> Iterator[tuple[Part, Part]]:
    """Each operator with its subgraph, followed by those inside it. A body that several share comes once."""
    pending, seen = [(subgraph, operator) for operator in reversed(operators)], set()
    while pending:
        found = pending.pop()
        yield found
        for index in reversed(bodies(found[1])):
            if index not in seen:
                seen.add(index)
                body = model.subgraphs[index]
                pending += [(body, operator) for operator in reversed(listed(body.operators))]


def add_tensor(subgraph: Part, tensor: Part, name: str) -> int:
    tensor.name = name.encode()
    subgraph.tensors.append(tensor)
    return len(subgraph.tensors) - 1


def new_operator(model: Part, kind: str, inputs: list[int], outputs: list[int]) -> Part:
    code = getattr(generated.BuiltinOperator, kind)
    model.operatorCodes.append(generated.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
    return generated.OperatorT(len(model.operatorCodes) - 1, inputs, outputs)
