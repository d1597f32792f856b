"""The front process. It reads its options as a line of JSON, answers with one line, and ends when its input does."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import ssl
import sys
import time
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

import nnsched
from nnsched._observing.log import Log
from nnsched._os import process
from nnsched._serve.front import READY, FrontOptions
from nnsched._serve.inference import http, rpc
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.service import Service


async def serve(options: FrontOptions) -> None:
    log = Log(None)
    unheard = logging.Logger("unheard", logging.CRITICAL)  # clients get their errors, and the server logs
    async with nnsched.Runtime.connect(os.fsdecode(options.socket), logger=unheard) as runtime:
        service = Service(Repository(Path(os.fsdecode(options.models)), runtime, log), options)
        async with contextlib.AsyncExitStack() as started:
            listening = {}
            for name, module, address in ("http", http, options.http), ("grpc", rpc, options.grpc):
                if address:
                    listening[name] = started.push_async_exit(contextlib.AsyncExitStack())
                    try:
                        bound = await listening[name].enter_async_context(module.serving(service, address))
                    except OSError as error:
                        raise nnsched.InvalidRequestError(f"cannot listen at {address}: {error}") from None
                    log.write("info", "serving", protocol=name, address=str(bound))
            gc.freeze()
            os.write(sys.stdout.fileno(), READY)
            await _work(service)
            await asyncio.gather(*(each.aclose() for each in listening.values()))


async def _work(service: Service) -> None:
    """Until its input ends."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin.fileno(), ended.set)
    checking = loop.create_task(service.repository.check_all(service.inferences.is_busy))
    while not ended.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), 1)
        service.pass_time(time.monotonic())
    loop.remove_reader(sys.stdin.fileno())
    checking.cancel()
    service.repository.stop()


def _is_not_a_clients_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for one that sends rubbish or leaves early, with which it could fill the disk."""
    theirs = HttpProcessingError, web.RequestPayloadError, ConnectionError
    return not (record.exc_info and isinstance(record.exc_info[1], theirs))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the server says when to end
    sys.argv[0] = "nnsched HTTP and gRPC"  # for `nnsched status`
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    logging.root.handlers[0].addFilter(_is_not_a_clients_fault)
    process.keep_freed_memory()
    options = msgspec.json.decode(sys.stdin.buffer.readline(), type=FrontOptions)
    try:
        if options.tls:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*options.tls, password=b"")
    except OSError as error:
        print(f"cannot use the certificate and the key, which have to be PEM with no password: {error}")
        return
    try:
        uvloop.run(serve(options))
    except nnsched.Error as error:
        print(error)


if __name__ == "__main__":
    main()
