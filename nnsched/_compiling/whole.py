"""Has a worker load a whole model. Its driver then reports its inputs and outputs, which is all that a plan needs."""

import contextlib
from collections.abc import Iterator

import msgspec

from nnsched._compiling.device_resources import DeviceResources
from nnsched._compiling.order import Order
from nnsched._compiling.retries import PlanFailedError
from nnsched._compiling.snapshot import Snapshot
from nnsched._dispatch.plan import PreparedPlan
from nnsched._errors import InvalidModelError, InvalidRequestError, UnsupportedError
from nnsched._graph import FUNCTION
from nnsched._planning import whole
from nnsched._planning.setup import Setup
from nnsched._protocol import to_worker
from nnsched._supervision.device import DeviceFailedError
from nnsched._supervision.ownership import Owner


async def load_whole(order: Order, setup: Setup, snapshot: Snapshot, resources: DeviceResources) -> PreparedPlan:
    source, format, ownership = order.source, snapshot.format, order.ownership
    step, is_function = whole.first_step(setup), format.name == FUNCTION.name
    if is_function and order.is_first:
        ownership.owner = Owner()  # so that it shares no worker, and no other model suffers for what it does
    step_set = resources.place(step.device, order.options, ownership=ownership, on_trial=False)
    step_set.preparer.streams = source.streams if is_function else ()
    request = to_worker.Prepare(
        model=step_set.number,
        name=order.name,
        steps={0: step},
        options=msgspec.structs.replace(order.options.prepare, deadline=order.deadline),
        files={},
        contents=[file.content if isinstance(file.content, bytes) else file.stamp for file in snapshot.files],
        save=False,
        whole=to_worker.Whole(format, source.options.shapes, len(step_set.preparer.streams)),
        takes_turn=is_function or step_set.device.is_cpu,
    )
    with contextlib.ExitStack() as on_failure, naming(source.where):
        on_failure.callback(step_set.close)
        try:
            worker = await step_set.load_first(request, snapshot.files)
            assert step_set.preparer.interface is not None
            plan = whole.plan_for(step, step_set.preparer.interface, source.options, setup)
            prepared = resources.prepared(
                order.name,
                plan,
                order.options,
                ownership=ownership,
                steps=[0],
                on_trial=False,
                bars=order.bars,
                begun=step_set,
            )
            step_set.keep(worker, msgspec.structs.replace(request, steps={0: plan.steps[0]}), snapshot.files)
            if plan.steps[0].keeps_state:
                await step_set.load_instances()
        except DeviceFailedError as failure:
            raise PlanFailedError(failure, setup, None) from None
        except UnsupportedError as error:
            raise PlanFailedError(DeviceFailedError(error, step.device), setup, None) from None
        on_failure.pop_all()
    return prepared


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Puts the model's name in front of what is wrong with it, or with its options."""
    try:
        yield
    except (InvalidModelError, InvalidRequestError, UnsupportedError) as error:
        raise type(error)(f"{where}: {error}") from None
