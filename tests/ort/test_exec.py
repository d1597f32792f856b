"""Programs that know nothing of nnsched, under `nnsched exec`."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import onnx
import pytest

import nnsched
import real_models
from nnsched._api.blocking import status_of_server
from servers import server_process
from tests.graphs import RELU
from tests.ort.models import ENDLESS

PROGRAMS = Path(__file__).parent / "programs"
FAMILY = """
import multiprocessing, subprocess, sys
from onnxruntime import InferenceSession
session = InferenceSession("relu.onnx")
def work():
    print(session.run(None, {"x": [-1, 2]})[0], "plain" if session._sess._runner._plain else "hosted", flush=True)
work()
if __name__ == "__main__":
    for method in "fork", "spawn":
        (child := multiprocessing.get_context(method).Process(target=work)).start()
        child.join()
    work()
    print(sys.modules["sitecustomize"].OWN)
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def server():
    with server_process() as server:
        yield server


def under_exec(server, *options):
    return [sys.executable, "-m", "nnsched", "exec", "--socket", server.path, *options, "--", sys.executable]


def test_children_are_scheduled_too_and_its_own_sitecustomize_and_exit_status_stay(server, tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    (tmp_path / "family.py").write_text(FAMILY)
    (tmp_path / "sitecustomize.py").write_text("OWN = 'its own'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ran = subprocess.run(
        [*under_exec(server), "family.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout.splitlines()) == (7, ["[0. 2.] hosted"] * 5 + ["its own"]), ran.stderr


def test_the_timeout_and_signals(server):
    code = f"""import numpy, onnxruntime, time
try: onnxruntime.InferenceSession({ENDLESS.SerializeToString()!r}).run(None, {{"x": numpy.array(1, "f")}})
except TimeoutError: print("missed", flush=True)
time.sleep(100)"""
    with subprocess.Popen([*under_exec(server, "--timeout", "0.05"), "-c", code], stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"missed\n"
        program.terminate()
        assert program.wait() == -signal.SIGTERM


@contextlib.contextmanager
def talking(command, code, **options):
    """Gives the program, and a way to have it evaluate an expression after that `code`."""
    loop = "\nimport sys\nfor line in sys.stdin: print(eval(line), flush=True)"
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, "-c", code + loop], stdin=pipe, stdout=pipe, text=True, **options) as program:

        def ask(expression):
            print(expression, file=program.stdin, flush=True)
            return program.stdout.readline().strip()

        yield program, ask


def status_of(server, program):
    with nnsched.BlockingRuntime.connect(server.path) as runtime:
        found = [each for each in status_of_server(runtime)["programs"] if each["pid"] == program.pid]
    return found[0] if found else {"completed": 0, "plain_sessions": []}


def plain_sessions_of(server, program, count):
    while len(found := status_of(server, program)["plain_sessions"]) != count:  # a notice gets no answer
        assert program.poll() is None
    return found


SESSION = """import numpy, onnxruntime, os
session = onnxruntime.InferenceSession("relu.onnx")
def run(): return session.run(None, {"x": numpy.float32([-1, 2])})[0]
"""


def test_no_run_fails_while_the_server_comes_and_goes(tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    absent = types.SimpleNamespace(path=tmp_path / "socket")
    with talking(under_exec(absent), SESSION, cwd=tmp_path, stderr=subprocess.PIPE) as (program, ask):
        for _ in "started after the program", "started again":
            assert ask("run()") == "[0. 2.]"
            with server_process(path=absent.path) as server:
                while not status_of(server, program)["completed"]:
                    assert ask("run()") == "[0. 2.]"
                plain_sessions_of(server, program, 0)
                (tmp_path / "relu.onnx").write_bytes(ENDLESS.SerializeToString())
        assert program.communicate()[1].count("no server") == 1


def test_a_child_that_drops_its_files_and_its_user_keeps_the_model(server, tmp_path):
    if os.geteuid():
        pytest.skip("only root can change its user")
    onnx.save(RELU, tmp_path / "relu.onnx")
    code = f"""{SESSION}
os.remove("relu.onnx")
if not os.fork():
    os.closerange(3, 1000)
    os.setuid(65534)
    print(run(), flush=True)
    os._exit(0)
os.wait()
print(run())"""
    ran = subprocess.run([*under_exec(server), "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "[0. 2.]\n" * 2, ran.stderr


@pytest.mark.parametrize("is_first", [True, False])
def test_under_gevent_a_session_is_plain_and_status_says_so(server, tmp_path, is_first):
    pytest.importorskip("gevent")
    onnx.save(RELU, tmp_path / "relu.onnx")
    parts = ["import gevent.monkey; gevent.monkey.patch_all(ssl=False)\n", SESSION]
    with talking(under_exec(server), "".join(parts if is_first else parts[::-1]), cwd=tmp_path) as (program, ask):
        assert ask("[each.get().tolist() for each in map(gevent.spawn, [run] * 2)]") == "[[0.0, 2.0], [0.0, 2.0]]"
        (listed,) = plain_sessions_of(server, program, 1)
        assert listed["model"] == "relu.onnx" and "gevent" in listed["reason"]
        ask("globals().pop('session') and None")
        plain_sessions_of(server, program, 0)


def test_a_python_without_nnsched_stops_spinning_and_status_says_why(server, tmp_path):
    onnx.save(RELU, tmp_path / "relu.onnx")
    code = f"import sys; sys.modules['nnsched'] = None\n{SESSION}"
    with talking(under_exec(server), code, cwd=tmp_path) as (program, ask):
        assert ask("run(), session.get_session_options().get_session_config_entry('session.force_spinning_stop')") == (
            "(array([0., 2.], dtype=float32), '1')"
        )
        assert "cannot import nnsched" in plain_sessions_of(server, program, 1)[0]["reason"]


def test_with_no_server_sessions_share_a_runtime_of_the_process(tmp_path):
    code = f"import nnsched; print(nnsched.ort.InferenceSession({RELU.SerializeToString()!r}).run(None, {{'x': [3]}}))"
    environment = os.environ | {"NNSCHED_SOCKET": "/absent/socket"}
    ran = subprocess.run([sys.executable, "-Werror", "-c", code], env=environment, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("[array([3.], dtype=float32)]\n", "")


@pytest.mark.parametrize(
    ("library", "files"),
    [
        ("piper", [real_models.piper, real_models.piper_settings]),
        ("silero_vad", []),
        ("rapidocr_onnxruntime", []),
        ("insightface", [real_models.resnet50]),
        ("optimum", [real_models.minilm, real_models.minilm_tokenizer, real_models.minilm_settings]),
        ("fastembed", [real_models.minilm, real_models.minilm_tokenizer, real_models.minilm_settings]),
    ],
)
def test_a_library_gives_the_same_answers(server, library, files):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    arguments = [PROGRAMS / f"with_{library}.py", *(file() for file in files)]
    alone = subprocess.run([sys.executable, *arguments], input=b"", stdout=subprocess.PIPE, check=True).stdout
    command, pipe = [*under_exec(server, "--priority", "low"), *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as program:
        assert json.loads(program.stdout.readline()) == json.loads(alone) != []
        own = status_of(server, program)
        assert own["completed"] and not own["plain_sessions"]
