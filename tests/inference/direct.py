"""The front's service in this process, with no network before it."""

import collections
import itertools
import time

import numpy as np

from nnsched._observing.log import Log
from nnsched._serve.front import FrontOptions
from nnsched._serve.inference import turns
from nnsched._serve.inference.clients import Client, Connection
from nnsched._serve.inference.exchange import Inference
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.service import Service
from tests.inference.clients import write_model

_LOADS = collections.defaultdict(itertools.count)  # for names that differ, since the tests share their runtimes


def connection(client=None):
    """It has a list `closed`, which grows."""
    closed = []
    made = Connection(client or Client("here"), lambda: closed.append(True))
    made.closed = closed
    return made


def request(inputs=None, *, version="", outputs=None, **parameters):
    arrays = {name: np.asarray(each, getattr(each, "dtype", "f")) for name, each in (inputs or {}).items()}
    return Inference("m", version, "", parameters, arrays, outputs or {}, received=time.monotonic())


class Direct:
    """It serves one model, `m`."""

    def __init__(self, runtime, folder):
        self.folder, self.connection = folder, connection()
        self.repository = Repository(folder, runtime, Log(None))
        self.repository._loads = _LOADS
        self.service = Service(self.repository, FrontOptions(socket=b"", models=b"", body_limit=1 << 20))

    async def load(self, model, config="", version=1):
        write_model(self.folder / "m", model, config, version)
        await self.repository.load("m")
        return self.repository.served("m")

    async def infer(self, inputs, *, connection=None, **options):
        """The outputs, as lists."""
        inferences = self.service.inferences
        turns.client.set((connection or self.connection).client)
        with self.service.answers.stock.claim(connection or self.connection) as room:
            answer = await inferences.run(await inferences.admit(request(inputs, **options), room))
        return {each.name: each.array.tolist() for each in answer.outputs}
