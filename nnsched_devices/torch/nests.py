"""Lets an exported program be read without the classes that its arguments and results came in.

PyTorch refuses one whose class has not been registered, such as a `ModelOutput` before transformers is imported. All
that is needed of such a class is the names of its fields, and those are in the file.
"""

import collections
import json
from typing import Any

from torch.utils import _pytree as pytree


def stand_in_for_unknown_classes(graph_module: dict[str, Any]) -> None:
    """`graph_module` is that part of the program's JSON."""
    for name, named_tuple in graph_module.get("treespec_namedtuple_fields", {}).items():
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            stand_in = collections.namedtuple("StandIn", named_tuple["field_names"])  # type: ignore[misc]
            pytree._register_namedtuple(stand_in, serialized_type_name=name)  # noqa: SLF001
    signatures = filter(None, (entry.get("signature") for entry in graph_module["module_call_graph"]))
    nests = [json.loads(signature[side])[1] for signature in signatures for side in ("in_spec", "out_spec")]
    while nests:
        nest = nests.pop()
        nests += nest["children_spec"]
        if nest["type"] and nest["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register(nest["type"])


def _register(name: str) -> None:
    class StandIn(dict[Any, Any]):
        context: Any

    def build(values: Any, context: Any) -> StandIn:
        parts = list(values)
        built = StandIn(zip(_fields(context, len(parts)), parts, strict=True))
        built.context = context
        return built

    pytree.register_pytree_node(
        StandIn,
        lambda nest: (list(nest.values()), nest.context),
        build,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=lambda nest: ([(pytree.MappingKey(k), v) for k, v in nest.items()], nest.context),
    )


def _fields(context: Any, count: int) -> list[Any]:
    """transformers keeps a list of them as JSON. For a dataclass, that list is followed by those that are None."""
    try:
        listed = json.loads(context)
        fields = listed[0] if isinstance(listed[0], list) else listed
        return fields if isinstance(fields, list) and len(set(fields)) == count else list(range(count))
    except (TypeError, ValueError, LookupError):
        return list(range(count))
