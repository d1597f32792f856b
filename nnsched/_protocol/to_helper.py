"""What the helper is asked, and what it answers. It works on one model at a time, from `Load` until `Forget`."""

import msgspec

from nnsched._graph import Format, LoadOptions, Operation, Shape, Validation, WholeFormat
from nnsched._planning.plan import Plan
from nnsched._planning.setup import DeviceConfig, Setup
from nnsched._protocol.messages import Failure, Message, Ok


class Load(Message, frozen=True):
    """Descriptors: the model file to fill, the model, and the `held` files among those of its external data.

    If the caller `can_ask` for others that are needed, the summary lists them, and nothing is loaded.
    Nor is a whole model. The drivers of these `devices` are the first to be asked whether it is one.
    """

    folder: bytes | None
    held: list[str]
    options: LoadOptions
    can_ask: bool
    devices: list[DeviceConfig]
    name: bytes


class Summary(msgspec.Struct, frozen=True):
    """What a compile needs of a model before it has a plan. `external` has the locations of its other files.

    Of a whole model it has only the format, and the `driver` that has recognised it, if any had to.
    In the cache, `revision` stands for the code of those that were asked and are not installed.
    """

    format: Format | WholeFormat
    operations: list[Operation]
    external: list[str]
    driver: str | None = None
    revision: bytes = b""


class Loaded(Message, frozen=True):
    """`seen` has the number, the size and the time of each external file, as it was read."""

    summary: Summary
    seen: dict[str, tuple[int, ...]]


class Validate(Message, frozen=True):
    pass


class Validated(Message, frozen=True):
    validation: Validation


class Asking(Message, frozen=True):
    """On the helper's job channel: whose driver it is running, so that a crash can be blamed. `Consult` is for it."""

    device: str | None


class Declare(Message, frozen=True):
    """Plan and cut the loaded model by what the devices declare. Answered by `Proposed`, with one plan.

    `context` goes into the steps' tokens. With none, they have none. If it `may_presume`, and the home engine would
    get all that it supports, that is not asked: preparing the model tells as much, and asking takes longer.
    """

    setup: Setup
    context: bytes | None
    may_presume: bool


class Propose(Message, frozen=True):
    """Other plans: by device; or, with their measured `speeds`, combining them; or on one thread of `narrow`."""

    shapes: dict[str, Shape]
    speeds: dict[str, float] = msgspec.field(default_factory=dict)
    narrow: str | None = None


class Proposed(Message, frozen=True):
    plans: list[Plan]


class Expect(Message, frozen=True):
    """Run the packed inputs on the model's home engine."""

    inputs: bytes


class Expected(Message, frozen=True):
    """Its packed results, which are None if it cannot run the whole model, or rejects the inputs."""

    results: bytes


class Forget(Message, frozen=True):
    pass


Request = DeviceConfig | Load | Validate | Declare | Propose | Expect | Forget
Reply = Ok | Failure | Loaded | Validated | Proposed | Expected
