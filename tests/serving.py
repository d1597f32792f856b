"""A server on a thread of this process, where its devices can be given fences."""

import asyncio
import concurrent.futures
import contextlib
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import ClassVar

from nnsched._api.settings import checked_settings
from nnsched._connection.remote.connection import RemoteConnection
from nnsched._serve.limits import Limits
from nnsched._serve.server import Server
from tests.logs import Log


class ThreadedServer:
    def __init__(self, settings=None, *, group=None, path=None, **limits):
        self._settings, self._group = settings or checked_settings(["onnxruntime"]), group
        self._limits = Limits(**{"memory": self._settings.memory_limit, **limits})
        self._path = path
        self.log, self._listening = Log(), concurrent.futures.Future()

    def __enter__(self):
        self._folder = tempfile.mkdtemp()  # pytest's own folders are too long for a socket
        self.path = self._path or Path(self._folder, "socket")
        self._thread = threading.Thread(target=asyncio.run, args=(self._run(),), daemon=True)
        self._thread.start()
        try:
            self._listening.result()
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        self._thread.join()
        shutil.rmtree(self._folder)

    def stop(self):
        if self._thread.is_alive():
            with contextlib.suppress(RuntimeError):  # its loop has just ended
                self._loop.call_soon_threadsafe(self.server.stop)

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        self.server = Server(self.path, self._settings, self._limits, group=self._group, logger=self.log)
        try:
            await self.server.run(lambda: self._listening.set_result(None))
        except Exception as error:
            self._listening.set_exception(error)


class OwnServer(RemoteConnection):
    """Stands where a `LocalConnection` would, and has a server of its own do the work."""

    _all: ClassVar = weakref.WeakSet()

    @classmethod
    def let_all_catch_up(cls):
        for each in list(cls._all):
            each.catch_up()

    def __init__(self, core):
        super().__init__("unset", core._logger, rejoins=False)
        self._server = ThreadedServer(core.settings, may_run_code=True)

    async def open(self, listener):
        self.joining.path = self._server.__enter__().path
        self._is_serving = True
        await super().open(listener)
        self._all.add(self)

    async def aclose(self):
        if self.__dict__.pop("_is_serving", False):
            try:
                await super().aclose()
            finally:
                self._server.__exit__()
