"""Finds out what devices there are. No process is left of that."""

import contextlib
from collections.abc import Sequence

import anyio

from nnsched._errors import DeviceLostError, Error
from nnsched._loop import in_thread
from nnsched._os.descriptors import HasDescriptor
from nnsched._planning.setup import HOME_ENGINES, DeviceConfig, is_home
from nnsched._protocol import messages, to_worker
from nnsched._supervision.process import Process
from nnsched._supervision.spawner import Spawner
from nnsched.driver import Description, installed_drivers

Configured = tuple[DeviceConfig, Sequence[HasDescriptor]]
Found = tuple[DeviceConfig, Sequence[HasDescriptor], Description]


async def find_devices(spawner: Spawner, given: Sequence[Configured] | None) -> list[Found]:
    """With none `given`, all that the drivers find, but for any other than the home engine that fails."""
    drivers = [] if given else await in_thread(installed_drivers)
    wanted: Sequence[Configured | str] = given or drivers
    outcomes: list[list[Found] | Error] = [[] for _ in wanted]

    async def find(place: int, each: Configured | str) -> None:
        title = f"driver {each!r}" if isinstance(each, str) else f"the worker of {each[0].name!r}"
        try:
            finder = await spawner.spawn("finder", title)
            try:
                outcomes[place] = await (_discover(finder, each) if isinstance(each, str) else _describe(finder, each))
            finally:
                finder.kill()
            await finder.gone.wait()  # some devices let only one process open them
        except Error as error:
            outcomes[place] = error

    async with anyio.create_task_group() as tasks:
        for place, each in enumerate(wanted):
            tasks.start_soon(find, place, each)
    found = [each for outcome in outcomes if not isinstance(outcome, Error) for each in outcome]
    failure = next((outcome for outcome in outcomes if isinstance(outcome, Error)), None)
    if failure and (given or not found):
        raise failure
    # Without it, other engines would take every model unchecked, and nobody would have chosen that.
    if not given and not any(is_home(config, description, "onnx") for config, _, description in found):
        outcome = outcomes[drivers.index(HOME_ENGINES["onnx"].driver)]
        raise outcome if isinstance(outcome, Error) else DeviceLostError("ONNX Runtime cannot start on the CPU")
    return found


async def _discover(finder: Process, driver: str) -> list[Found]:
    found = []
    for config in (await finder.call(messages.Discover(driver)).result(messages.Discovered)).devices:
        with contextlib.suppress(Error):
            found += await _describe(finder, (config, []))
    return found


async def _describe(finder: Process, device: Configured) -> list[Found]:
    return [(*device, (await finder.call(*device).result(to_worker.Described)).description)]
