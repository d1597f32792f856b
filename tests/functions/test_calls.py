"""What goes into a function, and what comes out."""

import functools
import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import nnsched
from nnsched._os import pages
from tests.functions.targets import COUNTED, Counter
from tests.graphs import RELU, X

VECTOR = "float32", (None,)
LARGE = 1 << 19  # elements, which is past the size that is simply copied


async def test_a_closure_takes_inputs_by_keyword_after_its_args(compile):
    offset = 100
    model = await compile(lambda a, *, x, z: {"y": a * x - z + offset}, {"z": (int, ()), "x": (int, ())}, args=[3])
    assert (await model.run({"x": 5, "z": 1}))["y"] == 114
    assert (model.name.split()[0], model.plan.steps[0].device) == ("lambda", "python")
    assert [(each.name, each.dtype, each.shape) for each in model.inputs.values()] == [
        ("z", np.int64, ()),
        ("x", np.int64, ()),
    ]


async def test_text_goes_both_ways_and_an_output_may_have_an_inputs_name(compile):
    def shout(text):
        return {"text": np.array([each.upper() for each in text]), "first": text[0], "count": len(text)}

    text = {"text": (str, (None,))}
    model = await compile(shout, text, text | {"first": (str, ()), "count": ("int32", ())})
    result = await model.run({"text": ["größe", "b"]})
    assert (result["text"].tolist(), result["first"].item(), result["count"]) == (["GRÖSSE", "B"], "größe", 2)


async def test_a_function_may_have_no_inputs(compile):
    assert (await (await compile(lambda: {"y": 7}, {})).run({}))["y"] == 7


async def test_outputs_are_converted_as_inputs_are_and_a_wrong_one_costs_only_its_request(compile):
    right = [[1, 2], (1.0, 2.0), np.float64([1, 2]), np.float32([1, 0, 2])[::2]]
    wrong = [
        ({"y": np.float32([1, 2, 3])}, r"output 'y' has shape \(3,\); expected \(2,\)"),
        ({"y": np.int64([1, 2])}, "output 'y' has dtype int64; expected float32"),
        ({"y": np.float64([1, 1e300])}, "does not fit"),
        ({"y": None}, "output 'y' has dtype object"),
        ({"y": [1, 2], "z": 0}, r"returned the outputs \['y', 'z'\]; expected \['y'\]"),
        ({}, r"returned the outputs \[\]"),
        (None, "returned a NoneType; expected a dict"),
    ]
    answers = [answer for answer, _ in wrong] + [{"y": each} for each in right]
    model = await compile(lambda x: answers.pop(0), outputs={"y": ("float32", (2,))})
    for _, said in wrong:
        with pytest.raises(nnsched.ExecutionError, match=said):
            await model.run({"x": 0})
    for _ in right:
        np.testing.assert_array_equal((await model.run({"x": 0}))["y"], np.float32([1, 2]), strict=True)


@pytest.mark.parametrize("size", [4, 5000, LARGE])
async def test_an_input_is_the_functions_own_to_keep_and_to_write(either, compile, size):
    class Delays:
        previous = None

        def __call__(self, x):
            x[0] = -1
            previous, self.previous = x if self.previous is None else self.previous, x[:]
            return {"y": previous}

    model = await compile(Delays, {"x": VECTOR}, {"y": VECTOR})
    frame = either.empty(size, "float32")
    for number in range(4):
        frame[...] = number
        result = (await model.run({"x": frame}))["y"]
        assert (frame == number).all()
        assert result[0] == -1 and (result[1:] == max(number - 1, 0)).all()


async def test_a_large_input_is_not_copied_and_what_is_written_to_it_reaches_no_later_call(either, compile):
    def look(x):
        last = x[-1]
        if x[0]:
            x[-1] = -1
        return {"y": [last, x.flags.owndata]}

    model = await compile(look, {"x": VECTOR}, {"y": VECTOR})
    frame = either.empty(LARGE + 1, "float32")[1:]
    for number, writes in enumerate([0, 0, 1, 0, 1, 1, 0]):
        frame[0], frame[-1] = writes, number
        assert (await model.run({"x": frame}))["y"].tolist() == [number, 0]
        assert frame[-1] == number


async def test_an_input_that_is_kept_by_a_call_that_fails_stays_as_it_was(either, compile):
    kept = []

    def keep(x):
        kept.append(x)
        return {"y": kept[-2]}

    model = await compile(keep, {"x": VECTOR}, {"y": VECTOR})
    frame = either.empty(LARGE, "float32")
    frame[...] = 1
    with pytest.raises(nnsched.ExecutionError, match="IndexError"):
        await model.run({"x": frame})
    frame[...] = 2
    assert ((await model.run({"x": frame}))["y"] == 1).all()


@pytest.mark.parametrize("advice", [pages._MADV_POPULATE_WRITE, 9999], ids=["new kernel", "old kernel"])
def test_pages_that_have_been_copied_no_longer_follow_their_file(monkeypatch, advice):
    monkeypatch.setattr(pages, "_MADV_POPULATE_WRITE", advice)
    pool = nnsched.MemoryPool(50_000)
    (shared := pool.array(50_000, "u1"))[...] = 1
    mapped = pages.CopyOnWrite(pool.fileno(), 4000, 40_000, None)
    mapped.copy_all()
    shared[...] = 2
    assert (np.asarray(mapped) == 1).all() and mapped.may_be_written()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs PyTorch")
async def test_pytorch_has_one_thread_cannot_write_to_the_caller_and_may_return_tensors(local, compile_locally):
    def doubled(x):
        import torch

        tensor = torch.from_numpy(x).mul_(2)
        return {"y": tensor.requires_grad_().bfloat16(), "threads": torch.tensor(torch.get_num_threads())}

    model = await compile_locally(doubled, {"x": VECTOR}, {"y": VECTOR, "threads": (int, ())})
    (frame := local.empty(LARGE, "float32"))[...] = 3
    result = await model.run({"x": frame})
    assert (result["y"] == 6).all() and (frame == 3).all() and result["threads"] == 1


async def test_functions_chain_with_models_and_fill_a_target(either, compile):
    before = await compile(lambda x: {"y": x * 2}, {"x": VECTOR}, {"y": VECTOR})
    after = await compile(lambda x: {"y": x + 1}, {"x": VECTOR}, {"y": VECTOR})
    relu, target = await either.compile(RELU), either.empty(4, "float32")
    middle = relu.submit({"x": before.submit(X)["y"]})
    await after.run({"x": middle["y"]}, into={"y": target})
    assert target.tolist() == [1, 5, 1, 9]
    await relu.aclose()


async def test_a_state_is_carried(compile):
    number = "int64", (1,)
    model = await compile(
        lambda x, total: {"total": total + x, "y": total},
        {"x": number, "total": number},
        {"total": number, "y": number},
    )
    state = model.state({"total": "total"})
    assert [(await model.run({"x": [each]}, state=state))["y"][0] for each in (3, 4, 5)] == [0, 3, 7]


async def test_calls_are_joined_only_with_max_batch(compile, pipes):
    started, go = pipes
    counter = Counter(started.path, go.path)

    def rows(x):
        counter(x[0])
        return {"y": x * 0 + len(x)}

    for options, sizes in ({}, {1}), ({"max_batch": 8}, {2, 3, 4}):
        model = await compile(rows, {"x": (int, (None,))}, {"y": (int, (None,))}, **options)
        first = model.submit({"x": [Counter.WAITS]})
        await started.heard()
        rest = [model.submit({"x": [Counter.WELL]}) for _ in range(4)]
        await (await compile(Counter, outputs=COUNTED)).run({"x": 0})  # so a server has had them all
        go.tell()
        await first
        assert max([(await each)["y"][0] for each in rest]) in sizes


async def test_a_named_target_is_imported_only_in_the_worker_from_a_path_added_late(compile, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("def read(x):\n    return {'y': x + int(open('number').read())}\n")
    (tmp_path / "number").write_text("40")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert (await (await compile("late_module:read")).run({"x": 2}))["y"] == 42
    assert "late_module" not in sys.modules


async def test_a_module_that_cannot_be_imported_by_name_goes_by_value(compile, tmp_path, monkeypatch):
    (path := tmp_path / "plug.py").write_text("K = 3\ndef times(k, x):\n    return {'y': k * K * x}\n")
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("plug", path))
    monkeypatch.setitem(sys.modules, "plug", module)
    spec.loader.exec_module(module)
    assert (await (await compile(functools.partial(module.times, 2))).run({"x": 2}))["y"] == 12


def test_validate_runs_none_of_it(tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "mark").touch, ()

    nnsched.validate(nnsched.Function("no_such:thing", inputs={}, outputs={"y": VECTOR}, args=[Marks()]))
    assert not (tmp_path / "mark").exists()


def test_a_class_of_a_script_runs_on_a_blocking_runtime_with_its_streams_closed(tmp_path):
    script = """
import os, nnsched
class Adder:
    def __init__(self, total): self.total = total
    def __call__(self, x):
        print("lost"); self.total += x
        return {"y": self.total}
with nnsched.BlockingRuntime(["python"]) as runtime:
    os.close(1)
    with open("file", "w") as file:
        assert file.fileno() == 1
        model = runtime.compile(nnsched.Function(Adder, args=[5], inputs={"x": (int, ())}, outputs={"y": (int, ())}))
        os._exit(int([model.run({"x": 2})["y"] for _ in range(2)][1]))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert not (tmp_path / "file").read_text()
