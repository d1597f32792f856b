"""Gets a plan's steps ready on their workers, through the drivers' cache files where there are any."""

from collections.abc import Awaitable, Callable

import anyio

from nnsched._cache import Cache
from nnsched._compiling.retries import StaleError
from nnsched._compiling.step_files import StepFiles
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import Error
from nnsched._loop import in_thread
from nnsched._os import machine
from nnsched._os.held import SMALL, HeldFile
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.step_set import StepSet
from nnsched.driver import PrepareOptions

# Of the machine's memory. Until a model that serves has been saved, there are up to three copies of its weights.
_LARGEST_SAVED_LATER = 1 / 16


class Preparation:
    def __init__(self, prepared: PreparedPlan, *, file: HeldFile, options: PrepareOptions) -> None:
        """`file` is the model file."""
        self.prepared = prepared
        # Of a replica, only those that have moved.
        numbers = (number for number, needs in enumerate(prepared.scheduled.steps) if needs.first)
        steps = {number: prepared.plan.steps[number] for number in numbers}
        self.files = StepFiles(prepared.name, steps, model_file=file, options=options)

    async def fetch(self, cache: Cache, *, trust: bool) -> None:
        if trust:
            await in_thread(self.files.fetch, cache)
        if not self.files.model_file.size and self.files.needs_graphs:
            raise StaleError

    def can_save_later(self) -> bool:
        """Whether the model may serve first, and be written to the cache afterwards.

        That takes a second load and a change of workers, so a small model gains nothing by it.
        """
        is_worth_it = SMALL < self.files.model_file.size <= machine.usable_memory() * _LARGEST_SAVED_LATER
        return is_worth_it and all(each.can_change_workers for each in self.prepared.step_sets.values())

    async def load(self) -> None:
        """Each step from its cache files if it has any, and otherwise from its graph."""

        async def load(device: str, step_set: StepSet) -> None:
            await step_set.load(*self.files.to_load(device, model=step_set.number))

        try:
            await self._on_each_device(load)
        except DeviceFailedError:
            if not self.files.saved:
                raise
            if self.files.fetched:
                raise StaleError from None
            # The driver cannot load what it has just saved. It may still compile the graphs.
            self.files.forget()
            await self._on_each_device(load)

    async def save(self, cache: Cache) -> None:
        """Compile into files what the cache lacks. All workers then load those, and share their pages."""

        async def save(device: str, step_set: StepSet) -> None:
            await self.files.save(cache, device, step_set.save, model=step_set.number)

        await self._on_each_device(save)

    def move_to_saved(self) -> None:
        """For steps that were saved after they were loaded."""
        for device, step_set in self.prepared.step_sets.items():
            step_set.move_to(*self.files.to_load(device, model=step_set.number))

    async def _on_each_device(self, action: Callable[[str, StepSet], Awaitable[None]]) -> None:
        failures: list[Error] = []

        async def act(device: str, step_set: StepSet) -> None:
            try:
                await action(device, step_set)
            except Error as error:
                failures.append(error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for device, step_set in self.prepared.step_sets.items():
                tasks.start_soon(act, device, step_set)
        if failures:
            raise failures.pop(0)
