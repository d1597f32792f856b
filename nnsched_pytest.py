"""Fixtures for tests that use nnsched.

pytest finds them wherever nnsched is installed; `-p no:nnsched` turns that off. nnsched itself is imported only when a
test uses one. Async tests may run on pytest-asyncio, in either mode and with any loop scope, or on AnyIO's plug-in.
"""

import inspect
import types
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest

_LOOP_SCOPES = "function", "class", "module", "package", "session"


@pytest.fixture
def nnsched_hold() -> Any:
    """The `nnsched.Gate` that holds the default `nnsched_devices`. It is open until the test shuts it.

    Your own simulated devices can take it as `hold`. A held call of a function that has missed its deadline still runs
    if the gate opens within a second, since such calls are left that long to finish.
    """
    import nnsched

    gate = nnsched.Gate()
    gate.open()
    return gate


@pytest.fixture
def nnsched_devices(nnsched_hold: Any) -> Any:
    """The devices of `nnsched_runtime`: "simulated" for ONNX, and "simulated-python" for functions.

    For others, parametrize it, or define a fixture of this name. None means the runtime's default devices.
    """
    import nnsched

    return [
        nnsched.Device("simulated", hold=nnsched_hold),
        nnsched.Device("simulated", name="simulated-python", wraps="python", hold=nnsched_hold),
    ]


@pytest.fixture
def nnsched_runtime(request: pytest.FixtureRequest, _nnsched_arguments: dict[str, Any]) -> Iterator[Any]:
    """A started runtime with an empty cache: a `Runtime` in an async test, and a `BlockingRuntime` in any other."""
    import nnsched

    # A runtime belongs to one event loop, so it has to be started by whichever plug-in runs the test, on that loop.
    marker = request.node.get_closest_marker("asyncio")
    if not inspect.iscoroutinefunction(request.function):
        with nnsched.BlockingRuntime(**_nnsched_arguments) as runtime:
            yield runtime
    elif marker and request.config.pluginmanager.hasplugin("asyncio"):
        scope = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope") or _default_loop_scope(request.config)
        yield request.getfixturevalue(f"_nnsched_on_{scope}_loop")
    else:
        yield request.getfixturevalue("_nnsched_on_any_loop")


@pytest.fixture
def _nnsched_arguments(nnsched_devices: Any, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Any]:
    return {"devices": nnsched_devices, "cache_dir": tmp_path_factory.mktemp("nnsched-cache")}


def _default_loop_scope(config: pytest.Config) -> str:
    try:
        return str(config.getini("asyncio_default_test_loop_scope"))
    except ValueError:  # pytest-asyncio has it from 0.26
        return "function"


def _new_starter() -> Any:
    """pytest-asyncio marks the function itself, so each fixture needs its own."""

    async def start(_nnsched_arguments: dict[str, Any]) -> AsyncIterator[Any]:
        import nnsched

        async with nnsched.Runtime(**_nnsched_arguments) as runtime:
            yield runtime

    return start


_nnsched_on_any_loop = pytest.fixture(name="_nnsched_on_any_loop")(_new_starter())


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.hasplugin("asyncio"):
        import pytest_asyncio

        fixtures = types.ModuleType("nnsched_on_asyncio")
        has_loop_scopes = "loop_scope" in inspect.signature(pytest_asyncio.fixture).parameters  # from 0.24
        for scope in _LOOP_SCOPES:
            name = f"_nnsched_on_{scope}_loop"
            options: dict[str, Any] = {"loop_scope": scope} if has_loop_scopes else {}
            setattr(fixtures, name, pytest_asyncio.fixture(_new_starter(), name=name, **options))
        config.pluginmanager.register(fixtures)
