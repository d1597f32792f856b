"""Which further devices a plan may be prepared on, and in what order.

What they support is for the helper to find out.
"""

from collections.abc import Collection

import msgspec

from nnsched._options import Preference
from nnsched._planning.plan import Bars, Plan, Reason, Step
from nnsched._planning.setup import DeviceFacts, Setup


def are_alike(one: DeviceFacts, other: DeviceFacts) -> bool:
    """Whether they differ only in which cores or which card they are."""
    first, second = one.description, other.description
    names = one.config.options.keys() | other.config.options.keys()
    differences = sum(one.config.options.get(name) != other.config.options.get(name) for name in names)
    allowed = 0 if first.hardware == second.hardware else 1  # the option that picks the card
    return (
        (one.config.driver, one.config.code, one.cores) == (other.config.driver, other.config.code, other.cores)
        and msgspec.structs.replace(first, hardware=second.hardware) == second
        and other.config.name not in one.rivals
        and differences <= allowed
    )


def may_move(step: Step, device: str, setup: Setup) -> bool:
    """Whether the device could add anything for this step, if it supports it."""
    if not step.device:  # control flow, which the runtime runs itself
        return False
    is_apart = step.device != device and device not in setup.devices[step.device].rivals
    return is_apart and Reason.PINNED not in step.reasons


def obstacle(setup: Setup, plan: Plan, device: str, *, bars: Bars, taken: Collection[str]) -> str | None:
    """Why the device is to get no replica. Those that are `taken` have one."""
    facts, steps = setup.devices[device], [step for step in plan.steps if step.device]
    able = facts.description.capabilities
    if able.is_last_resort:
        return "it is only a last resort"
    if not setup.is_candidate(device):
        return "it is not known to agree with the home engine"
    if any(its_device == device for *_, its_device in bars):
        return "it has failed"
    if setup.options.session is not None:
        return "a hosted session stays where it is"
    if any(step.is_seeded for step in steps):
        return "the model's random operations have a seed, whose sequence only one worker can keep"
    if any(step.keeps_state and setup.devices[step.device].description.type == "cpu" for step in steps):
        return "the model keeps state, and all its instances are on one device"
    if all(Reason.PINNED in step.reasons for step in steps):
        return "the placement keeps the model where it is"
    rivals = [name for name in facts.rivals if name in taken]
    if rivals or not any(may_move(step, device, setup) for step in steps):
        others = rivals or sorted(plan.devices.intersection(facts.rivals))
        return f"it shares its {'cores' if facts.description.type == 'cpu' else 'card'} with {', '.join(others)}"
    powers = [setup.devices[name].description.capabilities.power for name in plan.devices]
    if setup.options.preference is Preference.LOW_POWER and able.power > max(powers):
        return "it declares more power, and the model is for LOW_POWER"
    return None


def best_first(setup: Setup, plan: Plan, devices: Collection[str]) -> list[str]:
    """Devices that the plan does not use come first: those that are like one that it does, and then the fastest."""

    def standing(name: str) -> tuple[bool, bool, float]:
        facts = setup.devices[name]
        is_alike = any(are_alike(setup.devices[used], facts) for used in plan.devices)
        return name in plan.devices, not is_alike, facts.description.capabilities.time

    return sorted(devices, key=standing)
