"""Each Python under `nnsched exec` runs this as it starts. It does no more until the program imports ONNX Runtime.

That Python may be another than the server's, with no nnsched. So this keeps to the standard library, and to Python 3.8.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


class _Watcher:
    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "onnxruntime" or not os.environ.get("NNSCHED_EXEC"):
            return None
        # Some programs look for it before they import it, so this stays.
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, None) for each in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                _patch()

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _patch() -> None:
    try:
        from nnsched._ort.hooks import patch_for_exec
    except Exception as error:  # it may lack nnsched, or be too old for it
        _leave_all_plain(f"{sys.executable} cannot import nnsched: {error}")
    else:
        patch_for_exec()


def _leave_all_plain(reason: str) -> None:
    import contextlib
    import json

    with contextlib.suppress(Exception):  # in a Python or an engine that is older still, the program runs as it is
        notice, plain = _load("../../_notice.py"), _load("../plain.py")
        path = json.loads(os.environ["NNSCHED_EXEC"])["socket"]
        plain.leave_all_plain(plain.PlainSessions(lambda fields: notice.send(path, fields)), reason)


def _load(relative: str) -> ModuleType:
    """A file of the nnsched that started the program, under no name that the program could meet."""
    loader = SourceFileLoader("_nnsched", os.path.normpath(os.path.join(os.path.dirname(__file__), relative)))
    module = ModuleType(loader.name)
    loader.exec_module(module)
    return module


def _run_the_programs_own() -> None:
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if os.environ.get("NNSCHED_EXEC"):
        sys.meta_path.insert(0, _Watcher())
    _run_the_programs_own()
