"""The few places where nnsched comes between a program and ONNX Runtime.

The engine's Python classes stay as they are, and so do a program's subclasses. Only the native objects behind them are
replaced. This module is light, since a program under `exec` imports it with the engine.
"""

import dataclasses
import functools
import json
import logging
import os
import weakref
from collections.abc import Iterable
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as native

from nnsched._errors import InvalidRequestError, describe
from nnsched._ort import errors, forks, options, plain
from nnsched._ort.errors import UnsupportedError
from nnsched._ort.files import OpenedModel
from nnsched._ort.green import GREEN, has_green_threads
from nnsched._ort.setting import Setting, in_force

_create, _bind = onnxruntime.InferenceSession._create_inference_session, native.SessionIOBinding
# By the id of a session. Its own attributes are left alone, as a subclass may pickle or compare them.
_settings: dict[int, Setting] = {}


class InferenceSession(onnxruntime.InferenceSession):
    """ONNX Runtime's own class, whose model runs on nnsched. It raises `UnsupportedError` if that cannot be.

    It runs on the runtime of the `patched` that it is made in. Outside one, that is the server if there is one, and
    otherwise a runtime that all the sessions of the process share.
    """


def patch_for_exec() -> None:
    """Host all this process's sessions, on the terms that `nnsched exec` has left in the environment."""
    terms = json.loads(os.environ["NNSCHED_EXEC"])
    setting = Setting(compile_options={"priority": terms["priority"]}, socket=terms["socket"], timeout=terms["timeout"])
    in_force.insert(0, setting)


def _setting_of(session: Any) -> Setting | None:
    """`set_providers` makes a session anew, on the terms of its first making."""
    setting = _settings.get(id(session)) or next(reversed(in_force), None)
    if isinstance(session, InferenceSession):
        return dataclasses.replace(setting or Setting(), must_be_hosted=True)
    return setting


@functools.wraps(_create)
def _create_session(
    session: Any, providers: Any, provider_options: Any, disabled_optimizers: Iterable[str] | None = None
) -> None:
    setting = _setting_of(session)
    if setting is None:
        _create(session, providers, provider_options, disabled_optimizers)
        return
    if id(session) not in _settings:
        _settings[id(session)] = setting
        weakref.finalize(session, _settings.pop, id(session)).atexit = False
    _hold_devices()
    disabled = set(disabled_optimizers or ())
    plain.stop_spinning(session)
    given, opened = session._sess_options, OpenedModel(session._model_path, session._model_bytes)
    _create(session, providers, provider_options, disabled)
    options.note_copy(given, session._sess_options)
    try:
        if has_green_threads():
            raise UnsupportedError(GREEN)
        with forks.held_back:
            from nnsched._ort.adopting import adopt

        runner = adopt(session, opened, setting, disabled_optimizers=disabled)
    except InvalidRequestError as error:  # the engine would take a ValueError for a provider's failure, and try again
        raise errors.invalid_argument(str(error)) from None
    except Exception as error:
        if setting.must_be_hosted or not errors.is_of_hosting(error):
            raise
        _leave_plain(session, setting, describe(error))
    else:
        runner.free_plain()


@functools.cache
def _hold_devices() -> object:
    """Python has one object for each device. If a session were the first to give it out, it would keep that alive."""
    return onnxruntime.get_ep_devices()


def _leave_plain(session: Any, setting: Setting, reason: str) -> None:
    setting.plain_sessions.add(session._sess, plain.name_of(session), reason)
    if not setting.is_under_exec:
        logging.getLogger("nnsched.ort").warning("%s is not scheduled: %s", plain.name_of(session), reason)


def _bind_session(session: Any) -> Any:
    return _bind(session) if isinstance(session, native.InferenceSession) else session.binding()


options.start_noting_calls()
onnxruntime.InferenceSession._create_inference_session = _create_session
native.SessionIOBinding = _bind_session
