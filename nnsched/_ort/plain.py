"""What is done for a session that runs in its own program: its threads stop spinning, and `status` is told why.

A Python that has no nnsched loads this file by its path. So it keeps to the standard library, and to Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any, Callable  # noqa: UP035

_STOP = "session.force_spinning_stop"
_CHOICES = _STOP, "session.intra_op.allow_spinning", "session.inter_op.allow_spinning"
_NOT_LISTED = "", ""  # as a model and a reason


def stop_spinning(session: Any) -> None:
    """For a session that is about to be made. Its threads would otherwise spin for 36 ms after each run."""
    options = session._sess_options or sys.modules["onnxruntime"].SessionOptions()
    if not any(_has_entry(options, name) for name in _CHOICES):
        options.add_session_config_entry(_STOP, "1")
    session._sess_options = options


def _has_entry(options: Any, name: str) -> bool:
    try:
        options.get_session_config_entry(name)
    except RuntimeError:
        return False
    return True


def name_of(session: Any) -> str:
    return os.path.basename(session._model_path) if session._model_path else "the model"


class PlainSessions:
    """Those of this process, as a server knows them. `send` takes the fields of a notice, and says if it got there."""

    def __init__(self, send: Callable[[dict[str, object]], bool]) -> None:
        self._send = send
        self._reasons: dict[int, tuple[str, str]] = {}
        self._sent: tuple[int, list[tuple[str, str]]] = (os.getpid(), [])

    def add(self, owner: object, model: str, reason: str) -> None:
        """It is listed until it is removed, or `owner` is freed."""
        if id(owner) not in self._reasons:
            weakref.finalize(owner, self._forget, id(owner)).atexit = False
        self._reasons[id(owner)] = model, reason
        self._tell()

    def remove(self, owner: object) -> None:
        if id(owner) in self._reasons:
            self._reasons[id(owner)] = _NOT_LISTED  # the key stays, or `add` would give it a second finalizer
            self._tell()

    def _forget(self, key: int) -> None:
        self._reasons.pop(key, None)
        self._tell()

    def _tell(self) -> None:
        listed = sorted(set(self._reasons.values()) - {_NOT_LISTED})
        if self._sent == (os.getpid(), listed):
            return
        sessions = [{"model": model, "reason": reason} for model, reason in listed]
        if self._send({"plain_sessions": sessions}):
            self._sent = os.getpid(), listed


def leave_all_plain(listed: PlainSessions, reason: str) -> None:
    """In a Python that cannot host any."""
    kind = sys.modules["onnxruntime"].InferenceSession
    create = kind._create_inference_session

    @functools.wraps(create)
    def create_plain(session: Any, *arguments: Any, **options: Any) -> None:
        stop_spinning(session)
        create(session, *arguments, **options)
        listed.add(session._sess, name_of(session), reason)

    kind._create_inference_session = create_plain
