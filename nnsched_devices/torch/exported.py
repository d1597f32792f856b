"""Reads a .pt2 file, as `torch.export.save` writes it.

The inputs have the names of `forward`'s arguments, and the shapes that they were exported with. A dynamic dimension is
a free axis, and a request that breaks the export's rules for one gets `ExecutionError`. An argument that the export has
made a constant is not an input. The file's `extra_files` are the model's metadata. A file with CUDA tensors needs a GPU
to load.
"""

import contextlib
import importlib
import json
import re
import struct
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from nnsched import driver

from .._names import unique
from .formats import BEFORE_2_8
from .nests import stand_in_for_unknown_classes
from .values import leaves, numpy_type
from .whole import Runnable

_OPERATIONS_BETWEEN_STOPS = 8
_NUMBER_TYPES = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.get_default_dtype()}


def read(model: driver.WholeModel, device: torch.device) -> Runnable:
    program, metadata = _load(model)
    held = (*program.state_dict.values(), *program.constants.values(), *pytree.tree_leaves(program.example_inputs))
    if device.type != "cpu" or any(isinstance(each, Tensor) and each.device != device for each in held):
        program = move_to_device_pass(program, device)
    module = program.module()
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    in_spec, out_spec = program.call_spec
    names = _input_names(program, len(values))
    # Any other argument is a constant of the graph.
    places = [place for place, value in enumerate(values) if isinstance(value, (Tensor, *_NUMBER_TYPES))]

    def call(tensors: Sequence[Tensor]) -> Any:
        flat = list(values)
        for place, tensor in zip(places, tensors, strict=True):
            flat[place] = tensor if isinstance(values[place], Tensor) else tensor.item()
        arguments, keywords = pytree.tree_unflatten(flat, in_spec)
        return module(*arguments, **keywords)

    examples = pytree.tree_leaves(program.example_inputs) if program.example_inputs else list(map(_made_up, values))
    results = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in _results(module)]
    named = list(leaves(pytree.tree_unflatten(results, out_spec)))
    _add_stops(module)
    return Runnable(
        module=module,
        call=call,
        inputs=[_value(names[place], values[place]) for place in places],
        samples=[[torch.as_tensor(examples[place], device=device) for place in places]],
        outputs=list(map(_value, unique(name for name, _ in named), (value for _, value in named))),
        metadata=metadata,
    )


def _load(model: driver.WholeModel) -> tuple[Any, dict[str, str]]:
    """The program, and its extra files."""
    with open(model.path, "rb") as file, zipfile.ZipFile(model.path) as archive:
        if BEFORE_2_8 in archive.namelist():
            return torch.export.load(file), {}
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        names = [found[1] for path in members if (found := re.fullmatch(r"models/(.+)\.json", path))]
        if "model" not in names and len(names) != 1:
            held = f"the programs {names}" if names else "no exported program, and may be AOTInductor's"
            raise driver.UnsupportedError(f"it holds {held}; save one with torch.export.save")
        name = "model" if "model" in names else names[0]
        text = archive.read(members[f"models/{name}.json"]).decode()
        _import_operations(text)
        stand_in_for_unknown_classes(json.loads(text)["graph_module"])
        contents = load_pt2(file)
        program = contents.exported_programs[name]
        listing = members.get(f"data/weights/{name}_weights_config.json")
        if listing:
            mapped = model.mapped()
            for key, entry in json.loads(archive.read(listing))["config"].items():
                if not entry["use_pickle"]:
                    _point_into(mapped, members[f"data/weights/{entry['path_name']}"], program.state_dict[key])
    return program, contents.extra_files


def _import_operations(text: str) -> None:
    """A library of operations, such as torchvision's, is there only once its package has been imported."""
    for library, operation in set(re.findall(r'"torch\.ops\.(\w+)\.(\w+)', text)):
        if not hasattr(getattr(torch.ops, library), operation):
            with contextlib.suppress(ImportError):
                importlib.import_module(library)
        if not hasattr(getattr(torch.ops, library), operation):
            raise driver.UnsupportedError(f"it needs {library}::{operation}, and no package {library!r} defines that")


def _point_into(archive: memoryview, member: zipfile.ZipInfo, weight: Tensor) -> None:
    """PyTorch has read the weight into this worker's own memory. In the mapped file, all workers share it."""
    *_, name_bytes, extra_bytes = struct.unpack_from(zipfile.structFileHeader, archive, member.header_offset)  # type: ignore[attr-defined]
    start = member.header_offset + zipfile.sizeFileHeader + name_bytes + extra_bytes  # type: ignore[attr-defined]
    # The kernels take it for granted that a weight is aligned as PyTorch's own archives have it.
    if member.compress_type == zipfile.ZIP_STORED and member.file_size and start % 64 == 0 and weight.is_cpu:
        flat = torch.frombuffer(archive[start : start + member.file_size], dtype=weight.dtype)
        weight.data = flat.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _input_names(program: Any, count: int) -> list[str]:
    """The graph's own names for them are in lower case, and avoid Python's built-in ones such as "input"."""
    arguments, keywords = pytree.tree_unflatten(range(count), program.call_spec.in_spec)
    declared = program.module_call_graph[0].signature.forward_arg_names or [f"args_{n}" for n in range(len(arguments))]
    names = {place: name for name, place in leaves(dict(zip(declared, arguments, strict=False)) | keywords)}
    return unique(names.get(place, f"input_{place}") for place in range(count))


def _results(module: torch.fx.GraphModule) -> Sequence[Any]:
    results: Sequence[Any] = module.graph.output_node().args[0]
    return results


def _value(name: str, value: Any) -> driver.ValueInfo:
    if not isinstance(value, Tensor):
        return driver.ValueInfo(name, numpy_type(_NUMBER_TYPES.get(type(value)) or torch.as_tensor(value).dtype), ())
    sizes = map(str, value.shape)  # a number, a symbol, or an expression
    shape = tuple(int(size) if size.isdigit() else size if size.isidentifier() else None for size in sizes)
    return driver.ValueInfo(name, numpy_type(value.dtype), shape)


def _made_up(value: Any) -> Any:
    """For a file without the inputs that it was exported on. A symbol still has the size that it had there."""
    if isinstance(value, Tensor):
        return torch.zeros(list(map(_made_up, value.shape)), dtype=value.dtype)
    return value.node.hint if type(value) in _NUMBER_TYPES else value


def _add_stops(module: torch.fx.GraphModule) -> None:
    """A run is aborted where it calls a module, and an exported graph calls none."""
    module.add_submodule("_nnsched_stop", torch.nn.Identity())
    for node in [each for each in module.graph.nodes if each.op == "call_function"][::_OPERATIONS_BETWEEN_STOPS]:
        with module.graph.inserting_before(node):
            module.graph.call_module("_nnsched_stop", (None,))
    module.recompile()
