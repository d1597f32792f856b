"""The enumerations that callers and drivers share."""

import enum


class Priority(enum.IntEnum):
    """Which request runs first. A higher priority goes before any deadline of a lower one.

    Calls also take the name in lower case, such as "high".
    """

    LOW = 0
    MEDIUM = 1
    HIGH = 2


class Preference(enum.Enum):
    """What to tune a model for. Calls also take the name in lower case, such as "throughput".

    Attributes:
        LATENCY: The shortest time for each request.
        THROUGHPUT: The most requests in a given time. A job gets one thread, unless its deadline needs more.
        LOW_POWER: The devices that declare the least power.
    """

    LATENCY = "latency"
    THROUGHPUT = "throughput"
    LOW_POWER = "low_power"


class Level(enum.IntEnum):
    """How much a driver understands. It is shown no operation above its level. Each level includes those below it.

    Attributes:
        L1: Fixed shapes, in float32, int32, int64 and uint8.
        L2: The same operations, with `preference` and `reduced_precision`.
        L3: Unknown dimensions or rank, other numeric types and bool, per-channel quantisation, other domains, and
            TFLite's sparse weights.
        L4: int8 that is quantised per tensor, and If, Loop and Scan over fixed shapes.
        L5: Control flow over values that change size; strings, sequences, maps and optionals.
    """

    L1 = 1
    L2 = 2
    L3 = 3
    L4 = 4
    L5 = 5


class Hazard(enum.StrEnum):
    """A way in which engines that are all sound may give different results for an operation.

    `ROUNDING` marks the floats that lead to a comparison, a ranking or a rounding, where the last bit decides.
    """

    QUANTISED = "quantised arithmetic"
    TIES = "the order of ties"
    INTEGERS = "integer arithmetic"
    ROUNDING = "rounding before a threshold"


class BatchIfAllowed(int):
    """A `max_batch` for which a model that does not allow batching is not refused, but runs each request alone."""


class Keep(enum.Enum):
    """For how long a model stays loaded. `keep_loaded` chooses between the first two; a server uses the third."""

    ALWAYS = "always"
    WHILE_USED = "while used"  # and until its first use
    ON_DEMAND = "on demand"  # it is not even left loaded by its compile
