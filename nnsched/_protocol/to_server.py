"""What a program asks of its server, and what it hears. Most messages mirror a call of `Connection` or `Listener`."""

from typing import Any, Literal, Self

import msgspec

from nnsched import _errors
from nnsched._graph import LoadOptions, Operation, Shape
from nnsched._options import Keep, Priority
from nnsched._planning.padding import Filler
from nnsched._planning.report import PlanReport
from nnsched._protocol.client import DeviceInfo, Home, ModelInfo, Role, Target
from nnsched._protocol.loans import Loan
from nnsched._protocol.messages import Failure, Message
from nnsched._terms import Terms
from nnsched._timing import Timing
from nnsched.driver import PrepareOptions

# Raise it with any change to these messages, or to a type that they hold.
VERSION = 7
MOST_FILES = 200  # of a model's external data. One message carries at most 253 descriptors.
# The server remembers an end until it has the receipt for it: the ticket with this number plus the execution's.
RECEIPTS = 1 << 56

Topic = Literal["devices", "stats", "status"]


class Fault(msgspec.Struct, frozen=True, array_like=True):
    """An error, with the fields that its class adds."""

    failure: Failure
    timing: Timing | None
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: _errors.Error) -> Self:
        fields = dict(vars(error))
        return cls(Failure(type(error).__name__, str(error)), fields.pop("timing", None), fields)

    def error(self) -> _errors.Error:
        error = self.failure.error()
        vars(error).update(self.fields)
        if isinstance(error, _errors.DeadlineMissedError) and self.timing:
            error.timing = self.timing
        if isinstance(error, _errors.OutputTooSmallError):
            error.shapes = {name: tuple(shape) for name, shape in error.shapes.items()}
        return error


class Hello(Message, frozen=True):
    """What `nnsched status` is to call the program."""

    name: str


class Submit(Message, frozen=True):
    """A `Request`. Executions go by the program's own numbers."""

    model: int
    execution: int
    submitted: float
    priority: Priority
    deadline: float
    inputs: dict[str, Loan]
    after_fence: float
    loop_timeout: float
    producers: tuple[int, ...]
    pending: dict[str, tuple[int, str]] | None
    fences: int
    targets: dict[str, Target] | None
    replaces: int | None
    label: str | None
    stream: int | None
    is_deadline_fixed: bool


class OpenStream(Message, frozen=True):
    """The server keeps it under this ticket, which is negative, as the program has chosen it."""

    ticket: int
    model: int
    carry: dict[str, str]
    initial: dict[str, Loan]


class Settle(Message, frozen=True):
    """Whether the caller has got the result of this execution of the stream with that ticket."""

    stream: int
    execution: int
    is_accepted: bool


class Signal(Message, frozen=True):
    execution: int
    inputs: dict[str, Loan]


class Stop(Message, frozen=True):
    execution: int
    failure: Failure


class Unsent(Message, frozen=True):
    model: int
    request: Terms
    failure: Failure
    behind: dict[str, float]


class ExpectTimeout(Message, frozen=True):
    model: int
    seconds: float


class CloseModel(Message, frozen=True):
    model: int
    reason: str


class Compile(Message, frozen=True):
    """Descriptors: the model, its packed samples, and the `external` files, which are None if it has no folder. Then
    those of a function's `streams`.

    The server never waits for a program. If it needs pins or more files, it says so, and is asked again.
    """

    name: str
    loading: LoadOptions
    external: list[str] | None
    devices: list[str] | None
    prepare: PrepareOptions
    max_batch: int
    must_batch: bool
    pad: dict[str, Filler]
    replicas: int | None
    token: bytes | None
    deadline: float
    pins: dict[int, str] | None  # None if there is a placement that has yet to be asked
    streams: int = 0
    keep: Keep = Keep.WHILE_USED


class PlaceBuffer(Message, frozen=True):
    roles: list[Role]
    dtype: str
    capacity: Shape | None


class Upload(Message, frozen=True):
    home: Home
    capacity: Shape
    value: Loan


class Download(Message, frozen=True):
    value: Loan


class Ping(Message, frozen=True):
    """Its reply comes after all that the server had to say."""


Work = Compile | PlaceBuffer | Upload | Download | Ping


class Call(Message, frozen=True):
    """It gets one `Reply`, unless it is abandoned first."""

    number: int
    what: Work


class Abandon(Message, frozen=True):
    call: int


class Trace(Message, frozen=True):
    is_on: bool


class Goodbye(Message, frozen=True):
    """Answered by `Farewell`, once no worker can touch the program's memory."""


class Answer(Message, frozen=True):
    number: int
    data: dict[str, Any]
    devices: dict[str, DeviceInfo]


class Welcome(Message, frozen=True):
    """Descriptor: a socket for each `Question`, which any thread may ask and wait for."""

    memory_limit: int
    first: Answer  # about statistics


class Started(Message, frozen=True):
    execution: int


class Succeeded(Message, frozen=True):
    execution: int
    outputs: dict[str, Loan]
    timing: Timing


class Failed(Message, frozen=True):
    """With no `fault`, it has ended with the error of its `Stop`."""

    execution: int
    fault: Fault | None


class Compiled(Message, frozen=True):
    """`digest` stands for the model with its weights, on any server of this version."""

    info: ModelInfo
    defaults: dict[str, Loan]
    digest: bytes


class WantsFiles(Message, frozen=True):
    locations: list[str]


class WantsPins(Message, frozen=True):
    operations: list[Operation]
    devices: list[str]


class Placed(Message, frozen=True):
    home: Home | None


class Moved(Message, frozen=True):
    value: Loan | None


class Refused(Message, frozen=True):
    fault: Fault


class Pong(Message, frozen=True):
    pass


Outcome = Compiled | WantsFiles | WantsPins | Placed | Moved | Refused | Pong


class Reply(Message, frozen=True):
    call: int
    outcome: Outcome


class PlanChanged(Message, frozen=True):
    model: int
    plan: PlanReport


class LoadChanged(Message, frozen=True):
    """It may come before the `Compiled` of its model."""

    model: int
    is_loaded: bool


class Logged(Message, frozen=True):
    level: Literal["info", "warning"]
    event: str
    fields: dict[str, Any]


class Traced(Message, frozen=True):
    """A `Span`."""

    span: tuple[str, str, str, float, float, dict[str, Any]]


class Farewell(Message, frozen=True):
    """The last message. It has the program's final statistics. It `may_return` unless it is itself the reason."""

    reason: str
    may_return: bool
    last: Answer | None = None


class Question(Message, frozen=True):
    """The server first reads all that the program has sent, and sends all that it has to say."""

    number: int
    about: Topic


FromProgram = (
    Hello
    | Submit
    | OpenStream
    | Settle
    | Signal
    | Stop
    | Unsent
    | ExpectTimeout
    | CloseModel
    | Call
    | Abandon
    | Trace
    | Goodbye
)
FromServer = Welcome | Started | Succeeded | Failed | Reply | PlanChanged | LoadChanged | Logged | Traced | Farewell
