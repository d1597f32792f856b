"""Other servers of models. Each has an environment of its own, since KServe cannot be imported beside tritonclient."""

import contextlib
import os
import subprocess
import sys
import time
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

import real_models
import servers
from benchmarks.harness import CannotRunError

KSERVE_SET_UPS = "inline", "wide", "narrow"
MOSEC_SET_UPS = "narrow", "patient", "wide"
_ENVIRONMENT = {**os.environ, "PYTHONPATH": ""}


@contextlib.contextmanager
def kserve(model: Path) -> Iterator[Any]:
    """It has the addresses `http` and `grpc`, and a model for each set-up."""
    if not servers.has_namespaces():
        raise CannotRunError("this user may not make network namespaces, and KServe listens on every interface")
    command = _installed("kserve", "uvloop", "httptools")
    with servers.namespace(0) as (host, prefix), _running([*prefix, *command], model, host, [8080, 8081]) as peer:
        yield types.SimpleNamespace(http=f"{host}:8080", grpc=f"{host}:8081")
        peer.kill()  # it has no children, and would take seconds to stop


@contextlib.contextmanager
def mosec(model: Path) -> Iterator[str]:
    """Gives its address, which has a path for each set-up."""
    port = servers.free_port()
    options = "--address", "127.0.0.1", "--port", str(port), "--timeout", "30000", "--log-level", "error"
    with _running([*_installed("mosec"), *options], model, "127.0.0.1", [port]):
        yield f"127.0.0.1:{port}"


def _installed(name: str, *others: str) -> list[Any]:
    """The command that runs that peer."""
    folder = real_models.CACHE / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = name, *others, f"onnxruntime=={onnxruntime.__version__}"
        if subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], env=_ENVIRONMENT).returncode:
            raise CannotRunError(f"{name} could not be installed")
        (folder / "installed").touch()
    return [folder / "bin/python", "-P", Path(__file__).with_name(f"{name}_peer.py")]


@contextlib.contextmanager
def _running(command: Sequence[Any], model: Path, host: str, ports: Sequence[int]) -> Iterator[subprocess.Popen[bytes]]:
    environment, silent = {**_ENVIRONMENT, "MODEL": model}, subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=silent, stderr=silent) as peer:
        try:
            while not all(servers.is_listening(host, port) for port in ports):
                if peer.poll() is not None:
                    raise CannotRunError(f"{' '.join(map(str, command))} has ended with {peer.returncode}")
                time.sleep(0.1)
            yield peer
        finally:
            peer.terminate()
