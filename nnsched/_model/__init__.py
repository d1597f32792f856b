"""Model formats behind one graph view. Imported only in the helper process."""

from nnsched._model.control import Opened, can_open, open_control
from nnsched._model.cut import Cutter
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.levels import highest_need
from nnsched._model.limits import memory_cap
from nnsched._model.load import load
from nnsched._model.model import OnnxModel
from nnsched._model.parse import read_model
from nnsched._model.query import Query, learn_types
from nnsched._model.requirements import requirements
from nnsched._model.rows import values_by_rows
from nnsched._model.work import estimate_work, has_loop, is_reproducible, kind_of_work

__all__ = [
    "Cutter",
    "ExternalData",
    "ModelFile",
    "OnnxModel",
    "Opened",
    "Query",
    "can_open",
    "estimate_work",
    "has_loop",
    "highest_need",
    "is_reproducible",
    "kind_of_work",
    "learn_types",
    "load",
    "memory_cap",
    "open_control",
    "read_model",
    "requirements",
    "values_by_rows",
]
