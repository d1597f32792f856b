"""The files that a plan's steps are prepared from: the model file, and the drivers' own in the cache.

A step is `from_cache` if its driver has loaded its compiled form. These are compiled again from a cached graph instead:
steps of drivers with no cache files, plans that would need over 96 files, OpenVINO's steps with an input of unknown
rank, and ONNX Runtime's steps with control flow in a model of over 16 MB.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence

import msgspec

from nnsched._cache import Cache
from nnsched._loop import in_thread
from nnsched._os.descriptors import Descriptor
from nnsched._os.held import HeldFile, descriptors
from nnsched._planning.plan import Step
from nnsched._protocol import to_worker
from nnsched.driver import PrepareOptions

# Each may cost a descriptor for as long as its model is open. A plan with more is cached as graphs.
_MOST_FILES = 96

Send = Callable[[to_worker.Prepare, Sequence[Descriptor]], Awaitable[object]]


class StepFiles:
    def __init__(self, name: str, steps: Mapping[int, Step], *, model_file: HeldFile, options: PrepareOptions) -> None:
        """`model_file` is empty if the plan came from the cache, and all its steps were saved there."""
        self.name, self.steps, self.model_file, self.options = name, steps, model_file, options
        self.fetched: set[int] = set()  # the steps that the cache had
        self.saved: dict[int, list[HeldFile]] = {}  # cache files, by step
        self._tokens = {number: step.token for number, step in steps.items() if step.token and sum(step.files)}
        if sum(sum(step.files) for step in steps.values()) > _MOST_FILES:
            self._tokens = {}

    @property
    def needs_graphs(self) -> bool:
        return len(self.saved) < len(self.steps)

    @property
    def unsaved(self) -> list[int]:
        """The steps that their drivers have yet to compile into files."""
        return [number for number in self._tokens if number not in self.saved]

    def fetch(self, cache: Cache) -> None:
        """It blocks."""
        for number, token in self._tokens.items():
            entry = cache.get(token)
            if entry:
                self.saved[number] = entry.files
                self.fetched.add(number)

    def forget(self) -> None:
        """All its steps are to be prepared from their graphs."""
        self.saved, self.fetched = {}, set()

    async def save(self, cache: Cache, device: str, send: Send, *, model: int) -> None:
        """Has a worker compile the device's unsaved steps into files. They are not in the cache until `keep`."""
        numbers = [number for number in self.unsaved if self.steps[number].device == device]

        def begin() -> dict[int, list[Descriptor]]:
            counts = {number: sum(self.steps[number].files) for number in numbers}
            return {number: [cache.draft(self._tokens[number]) for _ in range(n)] for number, n in counts.items()}

        def finish() -> dict[int, list[HeldFile]]:
            finished = {number: list(map(cache.finish, files)) for number, files in drafts.items()}
            return {number: files for number, files in finished.items() if any(file.size for file in files)}

        if numbers:
            drafts = await in_thread(begin)
            request = self._request(model, numbers, drafts, [self.model_file], save=True)
            await send(request, [*descriptors([self.model_file]), *(file for its in drafts.values() for file in its)])
            self.saved |= await in_thread(finish)

    def to_load(self, device: str, *, model: int) -> tuple[to_worker.Prepare, list[HeldFile]]:
        numbers = [number for number, step in self.steps.items() if step.device == device]
        saved = {number: self.saved[number] for number in numbers if number in self.saved}
        held = [file for files in saved.values() for file in files]
        if len(saved) < len(numbers):
            held.insert(0, self.model_file)
        return self._request(model, numbers, saved, held, save=False), held

    def keep(self, cache: Cache, plan: tuple[bytes, bytes] | None) -> None:
        """Puts the new files in the cache and then, if it has a key and its bytes here, the plan. It blocks."""
        for number in self.saved.keys() - self.fetched:
            cache.put(self._tokens[number], b"", self.saved[number])
        if plan:
            cache.put(*plan, [self.model_file if self.needs_graphs else HeldFile(b"")])

    def _request(
        self, model: int, numbers: list[int], with_files: Mapping[int, object], held: Sequence[HeldFile], *, save: bool
    ) -> to_worker.Prepare:
        return to_worker.Prepare(
            model=model,
            name=self.name,
            # A worker has no use for the list of operations, which is most of a step's size.
            steps={each: msgspec.structs.replace(self.steps[each], operations=(), inexact=()) for each in numbers},
            options=self.options,
            files={number: self.steps[number].files for number in with_files},
            contents=[file.content if isinstance(file.content, bytes) else file.stamp for file in held],
            save=save,
        )
