"""Moves a session that ONNX Runtime has just made onto a runtime.

The engine loads the model first, so all its errors, warnings and descriptions are its own. Then its native session is
replaced, and freed.
"""

from collections.abc import Sequence
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as engine

from nnsched._ort import mirrors, options, plain
from nnsched._ort.errors import UnsupportedError
from nnsched._ort.files import OpenedModel
from nnsched._ort.hosted import HostedSession
from nnsched._ort.mirrors import Edge
from nnsched._ort.runner import Runner
from nnsched._ort.setting import Setting

_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}  # the second takes no ordinary operation


def adopt(session: Any, opened: OpenedModel, setting: Setting, *, disabled_optimizers: set[str]) -> Runner:
    """Raises `UnsupportedError`, and leaves the session as it is, if a worker would not give the very same."""
    providers, own_options = session.get_providers(), session._sess.session_options
    others = set(providers) - _ON_THE_CPU
    if others and setting.is_exact:  # a worker's settings and guards for a GPU are not the session's
        raise UnsupportedError(f"it runs on {min(others)}")
    if session._read_config_from_model:
        raise UnsupportedError("it takes its options from its file")
    options.note_copy(session._sess_options, own_options)
    terms, libraries = options.terms_of(own_options, disabled_optimizers), options.libraries_of(own_options)
    provider_options = [session.get_provider_options()[name] for name in providers]
    for path in libraries:  # a copy of options lacks their operations
        own_options.register_custom_ops_library(path)

    def load(source: str | bytes) -> Any:
        native = engine.InferenceSession(own_options, source, isinstance(source, str), False)
        native.initialize_session(providers, provider_options, disabled_optimizers)
        return native

    inputs, with_default, outputs = _edges(session, setting)
    runner = Runner(
        session._sess,
        name=plain.name_of(session),
        opened=opened,
        load=load,
        setting=setting,
        terms=terms,
    )
    hosted = HostedSession(
        session._sess, runner, inputs=[*inputs, *with_default], outputs=outputs, must_be_hosted=setting.must_be_hosted
    )
    described = _described(session, hosted.echo, inputs=len(inputs), with_default=len(with_default), outputs=outputs)
    runner.start()
    vars(session).update(described, _sess=hosted)
    return runner


def _edges(session: Any, setting: Setting) -> tuple[list[Edge], list[Edge], list[Edge]]:
    """Its inputs, those with a default, and its outputs, as the options of the compile leave them."""
    shapes, wanted = setting.compile_options.get("shapes") or {}, setting.compile_options.get("outputs")
    return (
        [Edge(each.name, each.type, shapes.get(each.name, each.shape)) for each in session._inputs_meta],
        [Edge(each.name, each.type, each.shape) for each in session._overridable_initializers],
        [
            Edge(each.name, each.type, each.shape)
            for each in session._outputs_meta
            if each.name in (wanted or [each.name])
        ],
    )


def _described(session: Any, echo: Any, *, inputs: int, with_default: int, outputs: Sequence[Edge]) -> dict[str, Any]:
    """Equals of the attributes that point into the native session, and would keep it and its weights alive."""
    metadata = echo.model_meta
    for name, member in vars(onnxruntime.ModelMetadata).items():
        if isinstance(member, property):
            setattr(metadata, name, getattr(session._model_meta, name))
    described = {
        "_inputs_meta": echo.inputs_meta[:inputs],
        "_overridable_initializers": echo.inputs_meta[inputs : inputs + with_default],
        "_outputs_meta": mirrors.echo(outputs).inputs_meta,
        "_model_meta": metadata,
    }
    for name in "_input_meminfos", "_output_meminfos":
        infos = vars(session).get(name, ())
        described[name] = [
            onnxruntime.OrtMemoryInfo(each.name, each.allocator_type, each.device_id, each.mem_type) for each in infos
        ]
    return {name: value for name, value in described.items() if name in vars(session)}
