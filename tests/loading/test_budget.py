"""More models than their workers have memory for."""

import asyncio
import contextlib

import numpy as np
import pytest

import nnsched
from nnsched import ResourceExhaustedError
from nnsched._api.settings import checked_settings
from tests.loading.models import MB, ONES, answer, heavy, loading
from tests.serving import ThreadedServer
from tests.waiting import until

# Each model's worker takes its weights and a part of its engine, so that two fit and three do not.
WEIGHTS, BUDGET = 32, 105 * MB


@pytest.fixture(scope="module")
async def crowded(tmp_path_factory):
    async with nnsched.Runtime(["onnxruntime"], model_memory=BUDGET, cache_dir=tmp_path_factory.mktemp("c")) as runtime:
        yield runtime, [await runtime.compile(heavy(value, WEIGHTS), name=str(value)) for value in range(4)]


async def test_compiles_make_room_too(crowded):
    runtime, models = crowded
    await until(lambda: runtime.stats()["memory"]["workers"] <= BUDGET)
    assert sum(model.loaded for model in models) <= 3


async def test_all_are_served_and_their_requests_are_grouped(crowded):
    runtime, models = crowded
    before = sum(loading(runtime, model)["loads"] for model in models)
    answers = await asyncio.gather(*(answer(model) for _ in range(10) for model in models))
    assert answers == [0, 1, 2, 3] * 10
    assert sum(loading(runtime, model)["loads"] for model in models) - before <= 8
    assert sum(model.loaded for model in models) <= 3


async def test_a_chain_of_more_models_than_fit_comes_to_its_end(crowded):
    executions = []
    for model in crowded[1]:
        executions.append(model.submit(ONES, wait_for=[each.fence for each in executions[-1:]]))
    assert [each["y"][0, 0] for each in await asyncio.gather(*executions)] == [0, 1, 2, 3]


async def test_a_model_that_is_larger_than_the_budget_is_refused(crowded):
    with pytest.raises(ResourceExhaustedError, match=r"huge.* needs 1\d\d MB, and model_memory is 110 MB"):
        await crowded[0].compile(heavy(1, 110), name="huge")


async def test_one_that_cannot_fit_beside_the_pinned_is_refused_until_they_go(crowded):
    runtime, models = crowded
    async with contextlib.aclosing(await runtime.compile(heavy(9, 72), keep_loaded=True)) as pinned:
        assert await answer(pinned) == 9
        for _ in range(2):
            with pytest.raises(ResourceExhaustedError, match=r"0 needs \d+ MB, .* cannot be unloaded take \d+ MB"):
                await answer(models[0])
        assert pinned.loaded
    assert await answer(models[0]) == 0


async def test_a_shared_model_outlives_the_program_that_opened_it(tmp_path):
    source = heavy(7).SerializeToString()
    with ThreadedServer(checked_settings(["onnxruntime"], unload_after=0, cache_dir=None)) as server:
        async with nnsched.Runtime.connect(server.path) as second:
            async with nnsched.Runtime.connect(server.path) as first:
                await answer(own := await first.compile(source))
                await until(lambda: not own.loaded)
                model = await second.compile(source)
                assert model.loaded
                assert loading(second, model)["loads"] == 2
            assert await answer(model) == 7
            await until(lambda: not model.loaded)
            assert await answer(model) == 7


class Ballast:
    def __init__(self, log):
        self.weights = np.ones(WEIGHTS * MB, np.uint8)
        with open(log, "a") as file:
            file.write("made ")

    def __call__(self, x):
        return {"y": x}


async def test_instances_that_cannot_all_fit_are_refused_after_the_first(tmp_path):
    log = tmp_path / "log"
    function = nnsched.Function(Ballast, args=[log], inputs={"x": (int, ())}, outputs={"y": (int, ())})
    async with nnsched.Runtime(["python"], model_memory=BUDGET, cache_dir=None) as runtime:
        with pytest.raises(ResourceExhaustedError, match=r"Ballast needs \d{3} MB, and model_memory is 110 MB"):
            await runtime.compile(function, replicas=4)
        assert log.read_text() == "made "
