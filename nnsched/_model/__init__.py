"""Model formats behind one graph view. Imported only in the helper process."""

from nnsched._model.cut import Cutter
from nnsched._model.external import ExternalData
from nnsched._model.file import ModelFile
from nnsched._model.levels import required_levels
from nnsched._model.load import OnnxModel, load
from nnsched._model.query import Query, learn_types
from nnsched._model.rows import values_by_rows
from nnsched._model.work import estimate_work, is_reproducible

__all__ = [
    "Cutter",
    "ExternalData",
    "ModelFile",
    "OnnxModel",
    "Query",
    "estimate_work",
    "is_reproducible",
    "learn_types",
    "load",
    "required_levels",
    "values_by_rows",
]
