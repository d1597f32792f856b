"""The tests of a driver with a format of its own."""

import contextlib
import io
import os
import random
import signal
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest

import nnsched
from nnsched._arrays.conform import check_shape
from nnsched.conformance._case import Case, Judge, numeric
from nnsched.conformance._common import CommonTests, check_a_later_run, keeps_state
from nnsched.driver import WholeFormat, find_driver

_SECONDS_TO_GET_UNDER_WAY = 0.2


class WholeModelTests(CommonTests):
    """Set `device`, and give `cases` whose models are the paths of files, or their bytes.

    If a model `keeps_state`, its case has what the first run gives. Two more things are for the first case's model:
    `rejected_inputs` are inputs that its engine refuses as it runs, and `slow_inputs` keep it busy for several seconds.

    The tests check that:

    - `recognise` takes these files and no others, and does not raise for a damaged one.
    - `load` reports the right inputs and outputs, and refuses a file or a companion that is cut short.
    - Results are right, also in a second model of the same file, from the cache, and in a worker that replaces a
      killed one.
    - No run affects the next, unless the model keeps state, and a rejected or aborted request harms no other.
    """

    rejected_inputs: ClassVar[Sequence[Mapping[str, Any]]] = ()
    slow_inputs: ClassVar[Sequence[Mapping[str, Any]]] = ()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Gives each case to the tests that take one."""
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", self.cases, ids=lambda case: case.name)

    @pytest.fixture
    def model(self, driven: nnsched.BlockingRuntime, case: Case) -> Iterator[Any]:
        """The case's model, newly loaded."""
        with contextlib.closing(driven.compile(case.model)) as compiled:
            yield compiled

    def test_there_is_a_case(self) -> None:
        """Or the other tests would say nothing."""
        assert self.cases and all(case.expected for case in self.cases), "add `cases`, each with its expected outputs"

    def test_its_files_are_recognised(self, driven: nnsched.BlockingRuntime, case: Case) -> None:
        """As a format that the device declares."""
        format, declared = self._recognise(_content(case)), driven.devices[self.device.name].formats
        assert isinstance(format, WholeFormat), f"`recognise` gave {format!r}; expected a WholeFormat"
        assert format.name in declared, f"`recognise` gave {format.name!r}, and `describe` declares {declared}"

    def test_other_files_are_not(self) -> None:
        """It is asked about every file that nnsched cannot read, so it would take another driver's."""
        for what, content in _other_files().items():
            assert self._recognise(content) is None, f"`recognise` claims {what}"

    def test_recognising_survives_damage(self, case: Case) -> None:
        """It may claim such a file or not, but it must not raise."""
        content, rubbish = _content(case), random.Random(0).randbytes(4096)
        lengths = {*range(1, 33), *(len(content) * eighths // 8 for eighths in range(1, 8)), len(content) - 1}
        for length in sorted(lengths):
            self._recognise(content[:length])
            self._recognise(content[:length] + rubbish)

    def test_a_truncated_file_is_refused(self, driven: nnsched.BlockingRuntime, case: Case, tmp_path: Path) -> None:
        """With an exception from `load`, and not a crash or a wrong answer. So is an empty one, and a companion."""
        files = {".model": _content(case)}
        format = None if isinstance(case.model, bytes) else self._recognise(files[".model"])
        if format:
            beside = {suffix: Path(case.model).with_suffix(suffix) for suffix in format.companions}
            files |= {suffix: path.read_bytes() for suffix, path in beside.items() if path.exists()}
        for number, (cut, part) in enumerate((suffix, part) for suffix in files for part in (0.5, 0)):
            for suffix, content in files.items():
                kept = content[: int(part * len(content))] if suffix == cut else content
                (tmp_path / f"{number}{suffix}").write_bytes(kept)
            try:
                model = driven.compile(tmp_path / f"{number}.model")
            except (nnsched.InvalidModelError, nnsched.UnsupportedError):
                continue
            with contextlib.closing(model), _explained(f"`load` took a {cut} file that was cut short"):
                Judge(driven, model).run(case)

    def test_it_reports_its_inputs_and_outputs(self, model: Any, case: Case) -> None:
        """With the names, the types and the shapes that the case has."""
        for role, reported, values in ("input", model.inputs, case.inputs), ("output", model.outputs, case.expected):
            assert set(reported) == set(values), f"it reports the {role}s {[*reported]}; the case has {[*values]}"
            for name, value in numeric(values).items():
                info, subject = reported[name], f"{role} {name!r}"
                assert info.dtype == value.dtype, f"it reports {info.dtype} for {subject}; the case has {value.dtype}"
                check_shape(value.shape, info, subject)

    def test_results_are_right_and_stay_so(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """Unless it says that it `keeps_state`, no run may affect the next: not even one of the model's other cases."""
        Judge(driven, model).run(case)
        with _explained("the first run was right: if one run affects the next, set `keeps_state`"):
            for each in [each for each in self.cases if each.model == case.model] * 3:
                check_a_later_run(driven, model, each)

    def test_each_load_starts_afresh(self, driven: nnsched.BlockingRuntime, model: Any, case: Case) -> None:
        """Two models may share a worker, so state belongs in the `LoadedModel`, and not in its class or its driver."""
        Judge(driven, model).run(case)
        with contextlib.closing(driven.compile(case.model, preference=nnsched.Preference.THROUGHPUT)) as second:
            model.run(case.inputs)
            with _explained("another model of the same file had run"):
                Judge(driven, second).run(case)

    def test_a_good_request_after_a_rejected_one(self, driven: nnsched.BlockingRuntime) -> None:
        """Nor may that change the state of a model that keeps any."""
        if not self.rejected_inputs:
            pytest.skip("there are no `rejected_inputs`")
        case = self.cases[0]
        with contextlib.closing(driven.compile(case.model)) as model:
            for bad in self.rejected_inputs:
                with pytest.raises(nnsched.ExecutionError):
                    model.run(bad)
                if not keeps_state(model):
                    Judge(driven, model).run(case)
            Judge(driven, model).run(case)

    def test_a_good_request_after_an_aborted_one(self, driven: nnsched.BlockingRuntime) -> None:
        """That is aborted if the driver can do so. Otherwise it loses its worker."""
        if not self.slow_inputs:
            pytest.skip("there are no `slow_inputs`")
        case = self.cases[0]
        for slow in self.slow_inputs:
            with contextlib.closing(driven.compile(case.model, replicas=1)) as model:
                with pytest.raises(nnsched.DeadlineMissedError):
                    model.run(slow, timeout=_SECONDS_TO_GET_UNDER_WAY)
                for _ in range(2):
                    check_a_later_run(driven, model, case)

    def test_a_new_worker_takes_over(self, case: Case) -> None:
        """It loads the model again, on a device that the old one had no chance to close."""
        with nnsched.BlockingRuntime([self.device], cache_dir=None) as runtime:
            model = runtime.compile(case.model)
            Judge(runtime, model).run(case)
            for pid in runtime.devices[self.device.name].pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            try:
                result = model.run(case.inputs)
            except nnsched.DeviceLostError:  # it was sent to the dead one, and may not be repeated
                result = model.run(case.inputs)
            Judge(runtime, model).check(result, case)

    def test_another_process_loads_from_the_cache(self, tmp_path: Path) -> None:
        """With every option that a compile may pass on."""
        options = {"priority": nnsched.Priority.HIGH, "preference": nnsched.Preference.LOW_POWER, "timeout": 600}
        for _ in "cold", "warm":
            with nnsched.BlockingRuntime([self.device], cache_dir=tmp_path) as runtime:
                for case in self.cases:
                    with contextlib.closing(runtime.compile(case.model, **options)) as model:
                        Judge(runtime, model).run(case)

    def _recognise(self, content: bytes) -> WholeFormat | None:
        """In this process, since a runtime takes an exception for a "no"."""
        driver = find_driver(self.device.driver) if isinstance(self.device.driver, str) else self.device.driver
        with tempfile.NamedTemporaryFile() as written:
            written.write(content)
            written.flush()
            with open(written.name, "rb") as file, _explained(f"the file: {len(content)} bytes, {content[:32]!r}"):
                return driver.recognise(file)


def _content(case: Case) -> bytes:
    return case.model if isinstance(case.model, bytes) else Path(case.model).read_bytes()


def _other_files() -> dict[str, bytes]:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("notes/readme.txt", "no model")
    return {
        "an empty file": b"",
        "a file of zeros": bytes(4096),
        "random bytes": random.Random(1).randbytes(4096),
        "plain text": b"404: Not Found\n",
        "any JSON": b'{"error": "not found"}',
        "any XML": b'<?xml version="1.0"?>\n<Error><Code>NoSuchKey</Code></Error>',
        "any zip archive": archive.getvalue(),
    }


@contextlib.contextmanager
def _explained(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
