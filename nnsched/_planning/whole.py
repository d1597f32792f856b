"""Plans for whole models: one step, on one of the devices that can read their format."""

from collections.abc import Mapping, Sequence

import msgspec

from nnsched._errors import InvalidRequestError, UnsupportedError
from nnsched._graph import FUNCTION, Header, Interface, LoadOptions, Operation, ValueInfo, WholeFormat, format_shape
from nnsched._options import Preference
from nnsched._planning.plan import Plan, Reason, Step
from nnsched._planning.setup import DeviceFacts, Setup
from nnsched._planning.threads import threads_for_whole
from nnsched.driver import PrepareOptions


def operation_of(format: WholeFormat) -> Operation:
    """The only one that such a model is known to have."""
    return Operation(0, "", format.name, "")


def candidates(devices: Mapping[str, DeviceFacts], format: WholeFormat, options: PrepareOptions) -> list[str]:
    """Best first. A device that computes with fewer bits needs the caller's leave, unless there is no other."""
    exact = [name for name, facts in devices.items() if facts.description.tolerance is None]
    names = list(devices) if options.reduced_precision or not exact else exact

    def standing(name: str) -> tuple[float, bool]:
        description = devices[name].description
        able = description.capabilities
        figures = able.reduced_precision if options.reduced_precision and able.reduced_precision else able
        return figures.power if options.preference is Preference.LOW_POWER else figures.time, description.type != "cpu"

    names.sort(key=standing)
    if format.name == FUNCTION.name:  # another type stands for hardware that only some functions know how to drive
        return [name for name in names if devices[name].description.type == devices[names[0]].description.type]
    return names


def first_step(setup: Setup) -> Step:
    """As far as it is known before its driver has loaded the model."""
    format = setup.format
    assert isinstance(format, WholeFormat)
    barred = {device for *_, device in setup.barred}
    free = [name for name in setup.devices if name not in barred]
    reasons = {
        Reason.REPLICA: setup.moved_to,
        Reason.PINNED: setup.pins.get(0),
        Reason.KEPT: next((device for *_, device in setup.kept), None),
        Reason.DECLARED: next(iter(free), None),
    }
    for reason, device in reasons.items():
        if device in free:
            facts = setup.devices[device]
            # A function says how many it takes, and the preference has no say in that.
            preference = Preference.LATENCY if format.name == FUNCTION.name else setup.options.preference
            return Step(
                device=device,
                operations=(operation_of(format),),
                inputs=(),
                outputs=(),
                format=format,
                threads=threads_for_whole(facts.cores, preference),
                reasons=(reason,),
            )
    raise UnsupportedError(f"no other device takes {format.title}")


def check_options(format: WholeFormat, loading: LoadOptions, *, is_padded: bool) -> None:
    needing_a_graph = {"signature": loading.signature is not None, "overridable": loading.overridable, "pad": is_padded}
    for option, is_given in needing_a_graph.items():
        if is_given:
            raise InvalidRequestError(f"{option} cannot be used with {format.title}, which only its driver can read")
    if loading.verbatim:
        raise UnsupportedError(f"it is {format.title}, which ONNX Runtime cannot read")


def plan_for(step: Step, interface: Interface, loading: LoadOptions, setup: Setup) -> Plan:
    _check_names("shapes", list(loading.shapes), interface.inputs, "inputs")
    _check_names("outputs", loading.outputs or (), interface.outputs, "outputs")
    # A server's offer to batch is no one's word that rows are independent, and nothing here could show that they are.
    batches = setup.batched and setup.must_batch
    inputs = tuple(_narrowed(info, loading.shapes.get(info.name)) for info in interface.inputs)
    if batches:
        for info in (*inputs, *interface.outputs):
            if not (info.is_numeric and info.shape and not isinstance(info.shape[0], int)):
                raise InvalidRequestError(
                    f"max_batch needs numbers with a free first axis in every input and output, and {info.name!r} is "
                    f"{'text' if info.dtype.kind == 'O' else info.dtype} of {format_shape(info.shape)}"
                )

    # Within a plan, a name stands for one value. An output may have that of an input, so it goes by another.
    values, taken = {}, {info.name for info in (*inputs, *interface.outputs)}
    for info in interface.outputs:
        value = info.name
        while value in taken and any(info.name == each.name for each in inputs):
            value += "'"
        values[info.name] = value
        taken.add(value)
    by_name = {info.name: info for info in interface.outputs}
    wanted = loading.outputs or tuple(by_name)
    step = msgspec.structs.replace(
        step,
        inputs=inputs,
        outputs=tuple(msgspec.structs.replace(info, name=values[info.name]) for info in interface.outputs),
        keeps_state=interface.keeps_state,
        threads=min(interface.threads or step.threads, setup.devices[step.device].cores),
        has_one_width=interface.keeps_state or interface.threads is not None,
        batches=batches,
    )
    assert isinstance(step.format, WholeFormat)
    return Plan(
        name=step.device,
        steps=[step],
        inputs=inputs,
        outputs=tuple(by_name[name] for name in wanted),
        output_values={name: values[name] for name in wanted},
        metadata=interface.metadata,
        header=Header(whole=step.format),
    )


def _check_names(option: str, given: Sequence[str], infos: Sequence[ValueInfo], what: str) -> None:
    names = [info.name for info in infos]
    for name in given:
        if name not in names:
            raise InvalidRequestError(f"{option} has {name!r}; the model's {what} are {names}")


def _narrowed(info: ValueInfo, sizes: tuple[int | None, ...] | None) -> ValueInfo:
    """The runtime can fix a free axis. Only the driver could have freed a fixed one."""
    if sizes is None:
        return info
    has = (None,) * len(sizes) if info.shape is None else info.shape
    pairs = list(zip(has, sizes, strict=False))
    if len(has) != len(sizes) or any(isinstance(own, int) and own != size for own, size in pairs):
        raise InvalidRequestError(
            f"shapes has {format_shape(sizes)} for {info.name!r}, which its driver takes only as {format_shape(has)}"
        )
    return msgspec.structs.replace(info, shape=tuple(own if size is None else size for own, size in pairs))
