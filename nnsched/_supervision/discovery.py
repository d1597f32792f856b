"""Finds out what devices there are."""

import contextlib
from collections.abc import Sequence

import anyio
import msgspec

from nnsched._errors import DeviceLostError, Error, InvalidRequestError
from nnsched._loop import in_thread
from nnsched._os.descriptors import HasDescriptor
from nnsched._planning.setup import HOME_ENGINES, DeviceConfig, is_home
from nnsched._protocol import messages, to_worker
from nnsched._supervision.process import Errands, Process
from nnsched._supervision.spawner import Spawner
from nnsched.driver import Description, installed_drivers

Configured = tuple[DeviceConfig, Sequence[HasDescriptor]]
Found = tuple[DeviceConfig, Sequence[HasDescriptor], Description]


async def find_devices(spawner: Spawner, errands: Errands, given: Sequence[Configured] | None) -> list[Found]:
    """The devices that are `given`, all of which have to start; or with none, all that the drivers find.

    In that case a driver that fails is left out, unless it is ONNX Runtime.
    """
    drivers = [] if given else await in_thread(installed_drivers)
    wanted: Sequence[Configured | str] = given or drivers
    outcomes: list[list[Found] | Error] = [[] for _ in wanted]

    async def find(place: int, each: Configured | str) -> None:
        title = f"driver {each!r}" if isinstance(each, str) else f"the worker of {each[0].name!r}"
        try:
            finder = await spawner.spawn_finder(each if isinstance(each, str) else each[0].driver, title, errands)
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
    return _one_for_each_exclusive_card(found, are_listed=bool(given))


def _one_for_each_exclusive_card(found: list[Found], *, are_listed: bool) -> list[Found]:
    """Each device has workers of its own, and such a card takes only one process. The fastest by its own word stays."""
    owners: dict[str, str] = {}
    for config, _, description in sorted(found, key=lambda each: each[2].capabilities.time):
        if description.exclusive and description.hardware:
            owner = owners.setdefault(description.hardware, config.name)
            if owner != config.name and are_listed:
                raise InvalidRequestError(
                    f"the devices {owner!r} and {config.name!r} are both on {description.hardware}, which only one "
                    "process may open; list one of them"
                )
    return [
        (config, files, description)
        for config, files, description in found
        if not (description.exclusive and description.hardware) or config.name in owners.values()
    ]


async def _discover(finder: Process, driver: str) -> list[Found]:
    found = []
    for config in (await finder.call(messages.Discover(driver)).result(messages.Discovered)).devices:
        with contextlib.suppress(Error):
            found += await _describe(finder, (config, []))
    return found


async def _describe(finder: Process, device: Configured) -> list[Found]:
    config, files = device
    described = await finder.call(config, files).result(to_worker.Described)
    return [(msgspec.structs.replace(config, revision=described.revision), files, described.description)]
