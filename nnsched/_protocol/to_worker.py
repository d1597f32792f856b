"""What a worker is asked, and what it answers. Jobs have a channel of their own, so that nothing holds them up."""

import msgspec

from nnsched._graph import Interface, Shape, ValueInfo, WholeFormat
from nnsched._memory.values import Handle, Held, Inline
from nnsched._os.held import Stamp
from nnsched._planning.plan import Step
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol.messages import Failure, Found, Message, Ok
from nnsched._protocol.questions import Answer, Consult
from nnsched.driver import Description, PrepareOptions

# On the control channel, whose first message is a `DeviceConfig`.


class Described(Message, frozen=True):
    description: Description
    revision: bytes = b""  # from a finder, for `DeviceConfig`


class Whole(msgspec.Struct, frozen=True):
    """Its companions come after the model file, and then so many `streams`. See `WholeModel`."""

    format: WholeFormat
    shapes: dict[str, tuple[int | None, ...]]
    streams: int


class Prepared(Message, frozen=True):
    """`memory` is the bytes that the steps hold on their device, if it tells. A whole model has an `interface`."""

    memory: int | None = None
    interface: Interface | None = None


class Prepare(Message, frozen=True):
    """The steps of one model that this device runs, by their numbers in the plan.

    Those in `files` are prepared from so many cache files or, with `save`, only compiled into them.
    The files are the model file, if any step needs it, and then the cache files. `contents` has the bytes of each, or
    else the stamp that it has to keep, if any. Those that have no bytes there come as descriptors.

    If it `is_source`, the one file is the caller's own, and unchecked. The engine loads that for the next `Prepare`.

    If it is of a `whole` model, it has one step, whose inputs and outputs may not be known yet.
    """

    model: int
    name: str
    steps: dict[int, Step]
    options: PrepareOptions
    files: dict[int, tuple[int, int]]
    contents: list[bytes | Stamp | None]
    save: bool
    is_source: bool = False
    whole: Whole | None = None
    takes_turn: bool = False  # it is done by the thread that runs jobs, which is sent `TakeTurn`

    @property
    def has_model_file(self) -> bool:
        return self.save or len(self.files) < len(self.steps)

    @property
    def descriptors(self) -> int:
        count = int(self.has_model_file) + sum(map(sum, self.files.values()))
        if self.whole:
            count += len(self.whole.format.companions) + self.whole.streams
        return count - sum(isinstance(content, bytes) for content in self.contents)


class Release(Message, frozen=True):
    model: int
    wants_answer: bool = False


class Abort(Message, frozen=True):
    """A job that `is_displaced` is still wanted. It is left to run if stopping it would spoil its step."""

    job: int
    is_displaced: bool


class Upload(Message, frozen=True):
    """Make a buffer as large as `value`, and answer `Found`. Descriptor, with a `shape`: what to write in it."""

    buffer: int
    value: ValueInfo
    shape: Shape | None


class Download(Message, frozen=True):
    """Descriptor: the file to fill."""

    buffer: int


class Drop(Message, frozen=True):
    buffer: int


# On the job channel.


class Map(Message, frozen=True):
    """Descriptor: the segment."""

    segment: int
    writable: bool


class Unmap(Message, frozen=True):
    segment: int


class Trim(Message, frozen=True):
    """It has been idle for a while, and is to give back its working memory."""


class TakeTurn(Message, frozen=True):
    """For a `Prepare` that has been sent. Code that was written for one thread may keep what only that can use."""


class Slot(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Memory for an output of `least` to `most` bytes. `shape` is the one expected, if there is a good guess."""

    segment: int
    offset: int
    least: int
    most: int
    shape: Shape | None = None


class Carry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An input that a stream feeds from an output, and the `job` that wrote what it holds now, if one did."""

    input: int
    output: int
    job: int | None


class Run(Message, frozen=True):
    """In a batch, `rows` has a count for each request, whose inputs and slots follow those of the one before.

    The outputs in `keep` go to new buffers, which have these numbers and capacities.
    """

    job: int
    model: int
    step: int
    deadline: float
    inputs: list[Handle | Inline | Held]
    slots: list[Slot | None]
    rows: list[int] | None = None
    keep: dict[int, tuple[int, Shape]] | None = None
    carry: tuple[Carry, ...] = ()


class Written(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=0):
    """An output that is in its slot or its buffer, or is waiting for a slot."""

    dtype: str
    shape: Shape


class Ran(Message, frozen=True):
    """`start` and `end` are on the worker's clock.

    `unplaced` gives the sizes of the outputs that fitted no slot. The worker keeps those until `Store`.
    """

    job: int
    start: float
    end: float
    outputs: list[Inline | Written]
    unplaced: dict[int, int]
    hardware: float | None = None


class Store(Message, frozen=True):
    """Memory for the unplaced outputs, answered by `Ran` again. With none they are dropped, and there is no answer."""

    slots: dict[int, Slot]


class RunFailed(Message, frozen=True):
    job: int
    failure: Failure
    end: float


Request = DeviceConfig | Prepare | Release | Abort | Upload | Download | Drop | Consult
Reply = Ok | Failure | Found | Described | Prepared | Answer
JobRequest = Map | Unmap | Trim | TakeTurn | Run | Store
JobReply = Ran | RunFailed
