"""How large a model may be. These are checked before any work that grows with what they bound."""

import contextlib
import math
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx import FunctionProto, ModelProto, NodeProto

from nnsched._errors import InvalidModelError
from nnsched._model.walk import bodies

OPERATIONS = 500_000
NESTING = 30  # protobuf parses little more
CALL_DEPTH = 100
GRAPH_BYTES = 1 << 31
TENSOR_BYTES = 1 << 36
SPARSE_BYTES = 1 << 30
RANK = 64  # numpy's


def too_deep() -> InvalidModelError:
    return InvalidModelError(f"its subgraphs are nested past the limit of {NESTING} deep")


def too_many() -> InvalidModelError:
    return InvalidModelError(
        f"with its subgraphs and function calls, it is past the limit of {OPERATIONS:,} operations"
    )


@contextlib.contextmanager
def memory_cap(more: int) -> Iterator[None]:
    """Lets the process take so many bytes more than it has."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = more + int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (cap if before[0] < 0 else min(cap, before[0]), before[1]))
    try:
        yield
    except MemoryError:
        raise InvalidModelError(f"checking it ran out of memory, or past the limit of {more >> 30} GiB") from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def check_tensor(subject: str, sizes: Sequence[int], width: int, most: int = TENSOR_BYTES) -> None:
    if len(sizes) > RANK:
        raise InvalidModelError(f"{subject} has {len(sizes)} dimensions, past the limit of {RANK}")
    if min(sizes, default=0) < 0:
        raise InvalidModelError(f"{subject} has a negative size in its shape {tuple(sizes)}")
    if math.prod(filter(None, sizes)) * width > most:
        raise InvalidModelError(f"{subject} has the shape {tuple(sizes)}, past the limit of {most >> 30} GiB a tensor")


def check_structure(proto: ModelProto) -> None:
    """Sizes up the model as it will be with every call expanded, without expanding any."""
    functions: dict[tuple[str, str, str], FunctionProto] = {}
    for function in proto.functions:
        if functions.setdefault((function.domain, function.name, function.overload), function) != function:
            raise InvalidModelError(f"function {function.name!r} is defined twice")
    known: dict[int, tuple[int, int, int, int]] = {}

    def of_call(function: FunctionProto, callers: tuple[FunctionProto, ...]) -> tuple[int, int, int, int]:
        if any(function is caller for caller in callers):
            chain = " -> ".join(caller.name for caller in (*callers, function))
            raise InvalidModelError(f"function {function.name!r} calls itself, in the cycle {chain}")
        if id(function) not in known and len(callers) < CALL_DEPTH:
            count, size, nesting, calls = of_nodes(function.node, (*callers, function))
            known[id(function)] = count, size + function.ByteSize(), nesting, calls + 1
        if id(function) not in known or known[id(function)][3] > CALL_DEPTH:
            raise InvalidModelError(f"calls of functions are nested past the limit of {CALL_DEPTH} deep")
        return known[id(function)]

    def of_nodes(nodes: Sequence[NodeProto], callers: tuple[FunctionProto, ...]) -> tuple[int, int, int, int]:
        """The count of operations, the bytes that calls add, and the depths of subgraphs and of calls."""
        count, size, nesting, calls = len(nodes), 0, 0, 0
        for node in nodes if count <= OPERATIONS else ():
            parts = [(of_nodes(body.node, callers), 1) for body in bodies(node)]
            if functions and (function := functions.get((node.domain, node.op_type, node.overload))):
                parts.append((of_call(function, callers), 0))
            for part, deeper in parts:
                count, size = count + part[0], size + part[1]
                nesting, calls = max(nesting, part[2] + deeper), max(calls, part[3])
        if count > OPERATIONS:
            raise too_many()
        if nesting > NESTING:
            raise too_deep()
        if size > GRAPH_BYTES:
            raise InvalidModelError("with its function calls expanded, it is past the limit of 2 GiB")
        return count, size, nesting, calls

    of_nodes(proto.graph.node, ())
    for function in functions.values():
        of_call(function, ())
