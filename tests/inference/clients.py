"""Triton's own clients, behind one way to await them."""

import asyncio
import inspect

import ml_dtypes
import numpy as np
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.graphs import parse

NUMBERS = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
VALUES = {name: np.array([np.iinfo(name).min, np.iinfo(name).max], name) for name in NUMBERS} | {
    "bool": np.array([True, False]),
    "float16": np.float16([0.1, -65504]),
    "float": np.float32([0.1, 1e-40]),
    "double": np.float64([0.1, 1e300]),
    "string": np.array(["", 'é"\0[,'], object),
}
GIVEN, TAKEN = (", ".join(f"{kind}[2] {side}_{kind}" for kind in VALUES) for side in "ab")
ALL_TYPES = parse(f"({GIVEN}) => ({TAKEN}) {{ {' '.join(f'b_{kind} = Identity(a_{kind})' for kind in VALUES)} }}")
BFLOAT16 = np.array([1.5, -3e30], ml_dtypes.bfloat16)
MODULES = {
    "http": tritonclient.http,
    "http asyncio": tritonclient.http.aio,
    "grpc": tritonclient.grpc,
    "grpc asyncio": tritonclient.grpc.aio,
}


def write_model(folder, model, config=None, version=1):
    (folder / str(version)).mkdir(parents=True)
    (folder / f"{version}/model.onnx").write_bytes(model.SerializeToString())
    if config is not None:
        (folder / "config.pbtxt").write_text(config)


def inputs_for(module, arrays, **options):
    inputs = [module.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
    return [each.set_data_from_numpy(array, **options) for each, array in zip(inputs, arrays.values(), strict=True)]


class Client:
    """Answers without tensors come as plain data."""

    def __init__(self, kind, server, **options):
        self.module, self.is_http = MODULES[kind], "http" in kind
        self.own = self.module.InferenceServerClient(server.http if self.is_http else server.grpc, **options)

    async def __call__(self, method, *arguments, **options):
        call = getattr(self.own, method)
        if options.get("headers"):
            options["headers"] = dict(options["headers"])  # it adds its own to them
        options |= {"as_json": True} if "as_json" in inspect.signature(call).parameters else {}
        return await answer if inspect.isawaitable(answer := call(*arguments, **options)) else answer

    async def infer(self, model, arrays, **options):
        return await self("infer", model, inputs_for(self.module, arrays), **options)

    async def refusal(self, call):
        """HTTP's number for the status, and the message."""
        (error,) = await asyncio.gather(call, return_exceptions=True)
        assert isinstance(error, InferenceServerException), error
        codes = {"INVALID_ARGUMENT": 400, "UNAUTHENTICATED": 401, "NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 413}
        codes |= {"PERMISSION_DENIED": 403, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504}
        return int(codes.get(error.status().removeprefix("StatusCode."), error.status())), error.message()
