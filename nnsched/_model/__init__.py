"""Model formats behind one graph view. Imported only in the helper process."""

from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.formats import format_of, load, read_model
from nnsched._model.limits import memory_cap
from nnsched._model.query import Query
from nnsched._model.requirements import requirements
from nnsched._model.view import Cutter, Opened, View

__all__ = [
    "Cutter",
    "ExternalData",
    "ModelFile",
    "Opened",
    "Query",
    "View",
    "format_of",
    "load",
    "memory_cap",
    "read_model",
    "requirements",
]
