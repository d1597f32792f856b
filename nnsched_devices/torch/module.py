"""Reads an `nn.Module` that the runtime has saved with its samples.

Its inputs are those that the sample names, each as a tensor of the sample's type. A `forward(*inputs)` gets them in the
sample's order. Every axis is free. The module is run on the samples as it loads, to learn its outputs.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnsched import driver

from .values import free_value, to_tensor
from .whole import Runnable


def read(model: driver.WholeModel, device: torch.device) -> Runnable:
    # Mapped, so that all workers on the CPU share the weights.
    _, module, samples = torch.load(model.path, map_location=device, mmap=True, weights_only=False)
    module.eval()
    module.to(device)  # for its side effects, such as packing an LSTM's weights for cuDNN
    inputs = []
    for name, first in samples[0].items():
        if any(each.keys() != samples[0].keys() or each[name].dtype != first.dtype for each in samples):
            raise driver.InvalidRequestError("its samples differ in the names or the types of their inputs")
        inputs.append(free_value(name, first.dtype, [each[name].ndim for each in samples]))
    tensors = [[to_tensor(each[info.name]).to(device) for info in inputs] for each in samples]
    return Runnable(module, _calling(module, list(samples[0])), inputs, tensors)


def _calling(module: torch.nn.Module, names: Sequence[str]) -> Callable[[Sequence[Tensor]], Any]:
    signature = inspect.signature(module.forward)
    kinds = {each.kind for each in signature.parameters.values()}
    if kinds and kinds <= {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}:
        return lambda tensors: module(*tensors)
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "nothing"
        raise driver.InvalidRequestError(
            f"the sample has {list(names)}, and `forward` takes {takes}: {error}"
        ) from None
    return lambda tensors: module(**dict(zip(names, tensors, strict=True)))
