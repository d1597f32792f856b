import contextlib
import os

import anyio
import pytest

import nnsched
from nnsched._api.settings import checked_settings
from tests.serving import ThreadedServer

DEVICES = ["onnxruntime", "python", nnsched.Device("python", name="npu", type="accelerator", exclusive=True)]


@pytest.fixture(scope="module")
def code_server():
    with ThreadedServer(checked_settings(DEVICES), may_run_code=True) as server:
        yield server


@pytest.fixture(scope="module")
async def local(lasting):
    return await lasting("functions", DEVICES)


@pytest.fixture(scope="module")
async def connected(code_server):
    async with nnsched.Runtime.connect(code_server.path) as runtime:
        yield runtime


@pytest.fixture(params=["local", "connected"])
def either(request, local, connected):
    return local if request.param == "local" else connected


def _compiler(runtime, closing):
    async def compile(target, inputs=None, outputs=None, args=(), threads=1, **options):
        scalar = "int64", ()
        inputs, outputs = {"x": scalar} if inputs is None else inputs, outputs or {"y": scalar}
        function = nnsched.Function(target, inputs=inputs, outputs=outputs, args=args, threads=threads)
        model = await runtime.compile(function, **options)
        closing.push_async_callback(model.aclose)
        return model

    return compile


@pytest.fixture
async def compile(either):
    """Compiles a function, by default from the number `x` to the number `y`, on each kind of runtime."""
    async with contextlib.AsyncExitStack() as closing:
        yield _compiler(either, closing)


@pytest.fixture
async def compile_locally(local):
    async with contextlib.AsyncExitStack() as closing:
        yield _compiler(local, closing)


class Pipe:
    """A named pipe between a test and its function, which is given `path`."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self.fd = path, os.open(path, os.O_RDWR)

    async def heard(self):
        await anyio.wait_readable(self.fd)
        return os.read(self.fd, 1)

    def tell(self):
        os.write(self.fd, b"x")


@pytest.fixture
def pipes(tmp_path):
    """One on which a function says that it has started, and one on which it waits to go on."""
    both = Pipe(tmp_path / "started"), Pipe(tmp_path / "go")
    yield both
    for each in both:
        os.close(each.fd)
