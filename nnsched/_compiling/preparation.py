"""Gets a plan's steps ready on their workers, through the drivers' cache files where there are any."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence

import anyio
import msgspec

from nnsched._cache import Cache
from nnsched._compiling.retries import StaleError
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import Error
from nnsched._loop import in_thread
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import HeldFile
from nnsched._protocol import to_worker
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.step_set import StepSet
from nnsched.driver import PrepareOptions

# Each may cost a descriptor for as long as its model is open. A plan with more is cached as graphs.
_MOST_FILES = 96


class Preparation:
    def __init__(self, prepared: PreparedPlan, *, file: HeldFile, options: PrepareOptions) -> None:
        """`file` is the model file. It is empty if the plan came from the cache, and all its steps were saved there."""
        self.prepared, self._plan = prepared, prepared.plan
        # Of a replica, only those that have moved.
        self._steps = {
            number: self._plan.steps[number] for number, needs in enumerate(prepared.scheduled.steps) if needs.first
        }
        self.fetched: set[int] = set()  # the steps that the cache had
        self._file, self._options = file, options
        self._saved: dict[int, list[HeldFile]] = {}  # cache files, by step

    async def from_graphs(self) -> None:
        self._saved, self.fetched = {}, set()
        await self._on_each_device(self._load)

    async def through_cache(self, cache: Cache, *, trust: bool) -> None:
        """Compile into files what the cache lacks. All workers then load those, and share their pages."""
        tokens = {number: step.token for number, step in self._steps.items() if step.token and sum(step.files)}
        if sum(sum(step.files) for step in self._steps.values()) > _MOST_FILES:
            tokens = {}
        for number, token in tokens.items() if trust else ():
            if entry := await in_thread(cache.get, token):
                self._saved[number] = entry.files
                self.fetched.add(number)
        if not self._file.size and self.needs_graphs():
            raise StaleError

        async def save(step_set: StepSet, numbers: list[int]) -> None:
            if missing := {each: tokens[each] for each in numbers if each in tokens and each not in self.fetched}:
                await self._save(step_set, missing, cache)

        await self._on_each_device(save)
        try:
            new = [file for number, files in self._saved.items() if number not in self.fetched for file in files]
            await self._on_each_device(self._load, meanwhile=functools.partial(cache.sum_up, new))
        except DeviceFailedError:
            if not self._saved:
                raise
            if self.fetched:
                raise StaleError from None
            await self.from_graphs()
        for number in self._saved.keys() - self.fetched:
            await in_thread(cache.put, tokens[number], b"", self._saved[number])

    def needs_graphs(self) -> bool:
        return len(self._saved) < len(self._steps)

    async def _save(self, step_set: StepSet, tokens: Mapping[int, bytes], cache: Cache) -> None:
        def begin() -> dict[int, list[Descriptor]]:
            counts = {step: sum(self._plan.steps[step].files) for step in tokens}
            return {step: [cache.draft(tokens[step]) for _ in range(count)] for step, count in counts.items()}

        def finish() -> dict[int, list[HeldFile]]:
            finished = {step: list(map(cache.finish, files)) for step, files in drafts.items()}
            return {step: files for step, files in finished.items() if any(file.size for file in files)}

        drafts = await in_thread(begin)
        empty = [file for files in drafts.values() for file in files]
        request = self._request(step_set, list(tokens), drafts, [self._file], save=True)
        await step_set.save(request, [self._file], empty)
        self._saved |= await in_thread(finish)

    async def _load(self, step_set: StepSet, steps: list[int]) -> None:
        saved = {step: self._saved[step] for step in steps if step in self._saved}
        held = [file for files in saved.values() for file in files]
        if len(saved) < len(steps):
            held.insert(0, self._file)
        await step_set.load(self._request(step_set, steps, saved, held, save=False), held)

    def _request(
        self,
        step_set: StepSet,
        steps: list[int],
        with_files: Mapping[int, object],
        held: Sequence[HeldFile],
        *,
        save: bool,
    ) -> to_worker.Prepare:
        return to_worker.Prepare(
            model=step_set.number,
            name=self.prepared.name,
            # A worker has no use for the list of operations, which is most of a step's size.
            steps={step: msgspec.structs.replace(self._plan.steps[step], operations=(), inexact=()) for step in steps},
            options=self._options,
            files={step: self._plan.steps[step].files for step in with_files},
            contents=[file.content if isinstance(file.content, bytes) else file.stamp for file in held],
            save=save,
        )

    async def _on_each_device(
        self, action: Callable[[StepSet, list[int]], Awaitable[None]], *, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """`meanwhile` is called in a thread."""
        failures: list[Error] = []

        async def act(step_set: StepSet, steps: list[int]) -> None:
            try:
                await action(step_set, steps)
            except Error as error:
                failures.append(error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            if meanwhile:
                tasks.start_soon(in_thread, meanwhile)
            for device, step_set in self.prepared.step_sets.items():
                tasks.start_soon(act, step_set, [each for each in self._plan.steps_on(device) if each in self._steps])
        if failures:
            raise failures.pop(0)
