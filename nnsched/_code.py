"""Carries a program's own functions and classes to its workers. Only a child ever calls `loads`."""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import pkgutil
import re
import sys
import threading
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import cloudpickle

from nnsched._errors import InvalidRequestError

_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_STEADY_MARSHAL = 2  # what later versions write depends on reference counts
_registering = threading.RLock()  # cloudpickle has one list of the modules that go by value


def dumps(thing: object) -> bytes:
    """What a worker can import goes by name, with this program's `sys.path`. The rest goes by value.

    That is a script, a notebook, a function's body, or a module that was loaded from outside the path, as pytest's may
    be. Raises whatever pickling does.
    """
    file = io.BytesIO()
    with pickling() as pickler:
        pickler(file).dump((SearchPath(), thing))
    return file.getvalue()


def loads(code: bytes | memoryview) -> Any:
    return pickle.loads(code)[1]


@contextlib.contextmanager
def pickling() -> Iterator[Any]:
    """The class that `dumps` pickles with, for a library that has a file of its own. Dump a `SearchPath` first."""
    with _registering, contextlib.ExitStack() as undo:
        yield type("Pickler", (_Pickler,), {"_undo": undo})


class SearchPath:
    """Whoever loads it gets this program's `sys.path`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _search_first, ([os.path.abspath(folder) for folder in sys.path],)


def _search_first(folders: list[str]) -> None:
    # So a name means what it does to the program, even if a server has a module of that name too.
    sys.path[:] = dict.fromkeys([*folders, *sys.path])


def named(name: str) -> object:
    """What to give `dumps` for "module:name". Only the worker imports the module, since its engine may crash."""
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(f"{name!r} is no name of Python code; expected 'module:name'")
    module = name.partition(":")[0]
    package = module.partition(".")[0]
    if module in sys.modules and not _can_import(package):
        try:
            return pkgutil.resolve_name(name)
        except AttributeError as error:
            raise InvalidRequestError(f"cannot find {name!r}: {error}") from None
    # A command such as `nnsched` has its own folder on the path, and not the one that it is run in.
    is_here = not _find(package) and PathFinder.find_spec(package, [os.getcwd()])
    return _Named(name, [os.getcwd()] if is_here else [])


class _Named:
    def __init__(self, name: str, folders: list[str]) -> None:
        self._arguments = name, folders

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve, self._arguments


def _resolve(name: str, folders: list[str]) -> Any:
    sys.path += [folder for folder in folders if folder not in sys.path]
    return pkgutil.resolve_name(name)


def _restore_code(marshalled: bytes, cell: Any) -> Any:
    """`cell` is the source of a notebook's cell, as `linecache` holds it."""
    code = marshal.loads(marshalled)
    if cell:
        linecache.cache[code.co_filename] = cell
    return code


def _find(package: str) -> ModuleSpec | None:
    """Where a fresh process would find it. `importlib.util.find_spec` would answer from `sys.modules`."""
    return next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)


def _can_import(package: str) -> bool:
    """Whether a worker that imports this name gets the module that this program has under it."""
    spec, module = _find(package), sys.modules.get(package)
    if spec is None or package == "__main__":
        return False
    file = getattr(module, "__file__", None)
    if file:
        return spec.origin == "frozen" or os.path.realpath(spec.origin or "") == os.path.realpath(file)
    if hasattr(module, "__path__"):  # a namespace package, which any folder of that name would pass for
        found = set(map(os.path.realpath, spec.submodule_search_locations or ()))
        return not found.isdisjoint(map(os.path.realpath, getattr(module, "__path__", ())))
    return spec.origin in ("built-in", "frozen")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    _undo: contextlib.ExitStack

    def __init__(self, file: io.BytesIO, protocol: int | None = None) -> None:
        super().__init__(file, protocol)
        self._can_import = functools.cache(_can_import)

    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, types.CodeType):  # cloudpickle would drop its file's name, and tracebacks their lines
            cached = linecache.cache.get(thing.co_filename, ())
            has_no_file = len(cached) == 4 and cached[1] is None and not os.path.exists(thing.co_filename)
            return _restore_code, (marshal.dumps(thing, _STEADY_MARSHAL), cached if has_no_file else None)
        if isinstance(thing, types.ModuleType):
            self._choose_for(thing.__name__)
            # cloudpickle knows only the plain class, and a module such as `torch.backends.cudnn` has one of its own.
            if type(thing) is not types.ModuleType and thing.__name__ in sys.modules:
                return importlib.import_module, (thing.__name__,)
        elif isinstance(thing, type | types.FunctionType):
            self._choose_for(thing.__module__)
        reduced = super().reducer_override(thing)
        if isinstance(thing, type) and isinstance(reduced, tuple):
            # cloudpickle tags a class with a random name. Without it the same code gives the same bytes in each run.
            make, arguments, *rest = reduced
            if len(arguments) > 2 and isinstance(arguments[-2], str) and re.fullmatch("[0-9a-f]{32}", arguments[-2]):
                return make, (*arguments[:-2], None, arguments[-1]), *rest
        return reduced

    def _choose_for(self, name: str | None) -> None:
        if name not in sys.modules or name in cloudpickle.list_registry_pickle_by_value():
            return
        module = sys.modules[name]
        if module.__name__ == name and not self._can_import(name.partition(".")[0]):
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
