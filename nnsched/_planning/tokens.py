"""Names for cached things. A name covers all that could change the thing, so a stale one is never asked for.

A step's name is its `cache_token`. It covers the model's bytes and external weights, the caller's own `cache_token`,
the step's operations, the device's name, options and driver version, the processor, the threads, `preference`,
`priority`, `reduced_precision`, and the versions of nnsched and onnx. A plan's name also covers the allowed devices,
`placement`, batching, and the shapes of the sample.
"""

import hashlib

import msgspec

# Raise it with any change to how models are cut, or to what a cache entry holds.
_VERSION = 13


def digest(*parts: object) -> bytes:
    """The same for equal values in any process. The encoding keeps the parts from running into each other."""
    return hashlib.sha256(msgspec.msgpack.encode((_VERSION, parts), order="sorted")).digest()


def step_token(context: bytes, device: object, options: object, subgraph: str, operations: list[int]) -> bytes:
    """`context` covers the model with its weights, the caller's token and the hardware.

    `subgraph` is the path to the body that holds the operations, so that two identical branches differ.
    """
    return digest("step", context, device, options, subgraph, operations)
