"""How many threads a job gets."""

import collections

import pytest

from nnsched import ExecutionError
from nnsched import Priority as P
from nnsched._errors import DeviceLostError
from nnsched._planning.threads import widths_up_to
from tests.scheduling import named as e
from tests.scheduling.routes import Bench


class Timed(Bench):
    """Each model's jobs take a time that depends on their threads."""

    def __init__(self, cores=2):
        super().__init__(cores=cores)
        self.curves, self.threads, self._left = {}, collections.defaultdict(list), {}

    def model(self, name, curve, **options):
        self.curves[name] = curve
        return self.flexible(name, widths_up_to(self.cores.size), **options)

    def play(self, seconds, *callers):
        """Each caller is a model and its options, and makes one request after another."""
        end, idle, owners = self.now + seconds, list(callers), {}
        self.threads.clear()
        while self.now < end:
            for caller in idle:
                owners[name := next(self._fresh)] = caller
                self.submit(name, caller[0], **caller[1])
            for job in self.jobs.values():
                if job.job not in self._left:
                    model = owners[job.executions[0]][0].name
                    self._left[job.job] = self.curves[model](job.variant.threads)
                    self.threads[model].append(job.variant.threads)
            running = [job for job in self.jobs.values() if job.worker not in self.paused]
            first = min(running, key=lambda job: self._left[job.job])
            step = max(0, min(self._left[first.job], self.scheduler.next_deadline - self.now))
            for job in running:
                self._left[job.job] -= step
            self.finish(first.executions[0], step) if self._left[first.job] <= 0 else self.wait(step)
            idle = [owners.pop(name) for name in list(owners) if name in self.ends]
        while self.jobs:
            self.finish(next(iter(self.running)), error=ExecutionError())
        return {
            model: collections.Counter(its[len(its) // 2 :]).most_common(1)[0][0] for model, its in self.threads.items()
        }


def scaling(seconds, serial=0.1):
    return lambda threads: seconds * (serial + (1 - serial) / threads)


@pytest.mark.parametrize(
    ("cores", "serial", "widest"), [(2, 0.1, 2), (2, 0.6, 2), (2, 0.9, 1), (64, 0.25, 16), (64, 0.001, 64), (64, 1, 1)]
)
def test_a_lone_job_gets_the_last_doubling_that_pays(cores, serial, widest):
    bench = Timed(cores)
    assert bench.play(30, (bench.model("m", scaling(0.5, serial)), {})) == {"m": widest}


def test_a_wide_run_that_only_seemed_slow_is_tried_again():
    bench = Timed()
    model = bench.model("m", lambda threads: 0.05)
    assert bench.play(5, (model, {})) == {"m": 1}
    bench.curves["m"] = scaling(0.05)
    assert bench.play(5, (model, {})) == {"m": 2}


@pytest.mark.parametrize(("cores", "callers", "threads"), [(2, 2, 1), (16, 2, 8), (16, 7, 2), (64, 100, 1)])
def test_a_models_jobs_divide_the_cores_and_are_wide_again_when_alone(cores, callers, threads):
    bench = Timed(cores)
    model = bench.model("m", scaling(0.1, 0.001))
    assert bench.play(3, *[(model, {})] * callers) == {"m": threads}
    bench.wait(10)
    assert bench.play(1, (model, {})) == {"m": cores}


@pytest.mark.parametrize(("queued", "threads"), [(3, 2), (30, 1)])
def test_a_camera_catches_up_wide_after_a_hiccup_but_a_long_queue_runs_narrow(queued, threads):
    bench = Bench()
    camera = bench.flexible("camera")
    for frame in range(60):
        bench.submit(frame, camera)
        bench.finish(frame, scaling(0.032)(bench.job_of(frame).variant.threads))
        bench.wait(0.015)
    for frame in range(100, 100 + queued):
        bench.submit(frame, camera)
    bench.finish(100, 0.02)
    bench.finish(101, 0.02)
    assert bench.job_of(102).variant.threads == threads


def test_sixteen_models_run_side_by_side():
    bench = Timed(64)
    callers = [(bench.model(str(number), scaling(0.1, 0.001)), {}) for number in range(16)]
    assert set(bench.play(3, *callers).values()) == {4}


def test_a_short_and_a_long_model_get_a_core_each():
    bench = Timed()
    short, long = bench.model("short", scaling(0.004)), bench.model("long", scaling(0.3))
    assert bench.play(10, (short, {}), (long, {})) == {"short": 1, "long": 1}
    assert len(bench.threads["short"]) > 0.9 * 10 / 0.004


@pytest.mark.parametrize(
    ("options", "threads"), [({"priority": P.HIGH}, 2), ({"timeout": 0.1}, 1), ({"timeout": 0.025}, 2)]
)
def test_only_work_of_its_own_priority_makes_a_job_narrow_and_only_if_it_has_the_time(options, threads):
    bench = Timed()
    camera, bulk = bench.model("camera", scaling(0.02)), bench.model("bulk", scaling(0.3))
    assert bench.play(5, (camera, options), (bulk, {}), (bulk, {}))["camera"] == threads


@pytest.mark.parametrize(("timeout", "threads"), [(float("inf"), 1), (1, 1), (0.025, 2)])
def test_throughput_leans_narrow_but_not_so_far_as_to_miss(timeout, threads):
    bench = Timed()
    assert bench.play(3, (bench.model("m", scaling(0.02), leans_narrow=True), {"timeout": timeout})) == {"m": threads}


def test_no_job_waits_for_a_width_to_be_prepared():
    bench = Bench()
    bench.teach(model := bench.flexible("m", loaded=False), 0.1, 0.1)
    for name in range(6):
        bench.submit(name, model)
    bench.finish(0, 0.1)
    assert bench.running == {1} and e.NeedWorker("m/1", P.MEDIUM, can_wait=True) in bench.log
    bench.workers("m/1", 20, 21)
    while bench.job_of(min(bench.running)).variant.threads == 2:
        bench.finish(min(bench.running), 0.1)
    assert bench.running in ({2, 3}, {3, 4})  # the wide worker may hold one


@pytest.mark.parametrize(("options", "is_asked"), [({"timeout": 0.032}, True), ({}, False)])
def test_a_tiny_job_beside_others_gets_its_narrow_worker_at_once_only_if_it_has_a_deadline(options, is_asked):
    bench = Bench()
    bench.teach(tiny := bench.flexible("tiny", loaded=False), 0.001, 0.001)
    bench.submit("other", bench.chain("cpu", threads=1), **({"timeout": 1} if options else {}))
    bench.wait(0.1)
    bench.submit("chunk", tiny, **options)
    bench.wait(0.001)
    assert bench.job_of("chunk").variant.threads == 2
    assert any(isinstance(each, e.NeedWorker) and each.step_set == "tiny/1" for each in bench.log) == is_asked


@pytest.mark.parametrize(("timeout", "threads"), [(0.067, 2), (0.2, 1)])
def test_a_deadline_is_not_risked_on_the_slow_first_run_of_a_new_worker(timeout, threads):
    bench = Timed()
    camera, bulk = bench.model("camera", scaling(0.04)), bench.model("bulk", scaling(0.1))
    bench.play(0.1, (camera, {}))  # alone, so that it is measured wide
    bench.play(5, (camera, {"timeout": timeout}), (bulk, {"timeout": 10}))
    assert min(bench.threads["camera"]) == threads


def test_with_no_room_for_narrow_workers_a_queue_is_served_wide():
    bench = Timed(16)
    model = bench.model("m", scaling(0.1, 0.001), loaded=False)
    for threads in 8, 4, 2, 1:
        bench.workers(f"m/{threads}", *[100] * (threads == 1), can_grow=False)
    assert bench.play(3, *[(model, {})] * 20) == {"m": 16}


def test_a_step_whose_narrow_worker_dies_runs_on_the_first_variant():
    bench = Bench()
    model = bench.flexible("m")
    bench.submit("gate", bench.chain("a"))
    for name in range(2):
        bench.submit(name, model, producers=("gate",))
    bench.finish("gate")
    lost = bench.jobs.pop(bench.job_of(0).job)
    assert lost.variant.threads == 1
    assert e.VariantFailed in map(type, bench.send(e.WorkerLost(lost.worker, DeviceLostError())))
    bench.finish(1)
    assert bench.job_of(0).variant is model.steps[0].first


def test_a_job_that_is_tied_to_a_width_which_does_not_pay_can_be_paused_by_an_equal():
    bench = Bench()
    model = bench.flexible("m")
    times = model.tenant(0).route(model).estimates[()].profile[0]
    for variant in model.steps[0].devices[0] * 3:
        times.add(variant, 1.0, is_finished=True)
    bench.submit("retried", model, fences=1)
    bench.scheduler.executions["retried"].has_failed = True
    bench.send(e.FenceSignalled("retried"))
    bench.submit("equal", bench.flexible("other"))
    assert bench.job_of("retried").variant.threads == 2
    for _ in range(10):
        if "equal" not in bench.running:
            bench.wait(0.02)
    assert bench.running == {"equal"}
