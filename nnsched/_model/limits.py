"""How large a model may be. These are checked before any work that grows with what they bound.

Memory is capped too: parsing may take 4 GiB plus 4 times the file, and inferring shapes 1 GiB plus 50 times the graph.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from nnsched._errors import InvalidModelError
from nnsched._os import process as linux

OPERATIONS = 500_000  # with those in subgraphs and function calls
NESTING = 30  # protobuf parses little more
CALL_DEPTH = 100
GRAPH_BYTES = 1 << 31
TENSOR_BYTES = 1 << 36
SPARSE_BYTES = 1 << 30  # once it is made dense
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
    try:
        with linux.growth_limited(more):
            yield
    except MemoryError:
        raise InvalidModelError(f"checking it ran out of memory, or past the limit of {more >> 30} GiB") from None


def check_tensor(subject: str, sizes: Sequence[int], width: int, most: int | None = None) -> None:
    most = most or TENSOR_BYTES
    if len(sizes) > RANK:
        raise InvalidModelError(f"{subject} has {len(sizes)} dimensions, past the limit of {RANK}")
    if min(sizes, default=0) < 0:
        raise InvalidModelError(f"{subject} has a negative size in its shape {tuple(sizes)}")
    if math.prod(filter(None, sizes)) * width > most:
        raise InvalidModelError(f"{subject} has the shape {tuple(sizes)}, past the limit of {most >> 30} GiB a tensor")
