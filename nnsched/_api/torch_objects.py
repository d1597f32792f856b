"""PyTorch's objects as models. Whoever has one has imported PyTorch, so nothing here imports it."""

import io
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnsched import _code
from nnsched._errors import InvalidModelError, InvalidRequestError, describe
from nnsched._graph import WholeFormat
from nnsched._wire import dtype_named
from nnsched.driver import TORCH_MODULE, TORCH_PROGRAM

Sample = Mapping[str, Any]


def format_of(model: object) -> WholeFormat | None:
    # By name, as another thread may be half way through importing PyTorch.
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    if ("torch", "Module") in bases:
        return TORCH_MODULE
    if ("torch", "ExportedProgram") in bases:
        return TORCH_PROGRAM
    return None


def saved(model: Any, name: str, samples: Sequence[Sample] | None) -> memoryview:
    """As its driver reads it. The caller's object is left as it is."""
    torch, file = sys.modules["torch"], io.BytesIO()
    is_module = format_of(model) == TORCH_MODULE
    if isinstance(model, torch.jit.ScriptModule):
        raise InvalidModelError(f"{name} is TorchScript, which cannot be pickled; load it in an nnsched.Function")
    if isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints"):
        raise InvalidModelError(
            f"{name} is the module of an ExportedProgram, which cannot be pickled; pass the program"
        )
    if is_module and samples == []:
        raise InvalidRequestError(
            f"{name} is an nn.Module, so it needs a sample to tell its inputs and outputs: pass sample= to compile, "
            "with an array for each argument of `forward` by name"
        )
    arrays = list(map(_as_arrays, samples or ())) if is_module else []
    try:
        if is_module:
            with _code.pickling() as pickler:
                library = types.SimpleNamespace(__name__=__name__, Pickler=_with_parametrizations(pickler))
                torch.save((_code.SearchPath(), model, arrays), file, pickle_module=library, pickle_protocol=4)
        else:
            torch.export.save(model, file)
    except MemoryError:
        raise
    except Exception as error:
        advice = "build it in an nnsched.Function instead"
        raise InvalidModelError(f"{name} cannot be sent to a worker ({describe(error)}); {advice}") from None
    return file.getbuffer()


def _as_arrays(sample: Sample) -> dict[str, NDArray[Any]]:
    """Python's floats become float32, as they would in PyTorch."""
    torch, arrays = sys.modules["torch"], {}
    for name, given in sample.items():
        try:
            if isinstance(given, np.ndarray | np.generic) and given.dtype.kind not in "OSUMm":
                arrays[name] = np.asarray(given)
                continue
            tensor = torch.as_tensor(given).detach().cpu()
            data = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            arrays[name] = data.view(dtype_named(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InvalidRequestError(f"the sample's input {name!r} is no array of numbers: {error}") from None
    return arrays


def _with_parametrizations(pickler: Any) -> type:
    """A module with one, such as `weight_norm`, refuses to be pickled, only because its class has no name to go by."""
    is_parametrized = sys.modules["torch"].nn.utils.parametrize.is_parametrized

    class Pickler(pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, sys.modules["torch"].nn.Module) and is_parametrized(thing):
                return object.__new__, (type(thing),), vars(thing)
            return super().reducer_override(thing)

    return Pickler
