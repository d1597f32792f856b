"""The enumerations that callers and drivers share."""

import enum


class Priority(enum.IntEnum):
    """Who runs first."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2


class Preference(enum.Enum):
    """What a driver should tune a model for."""

    LATENCY = "latency"
    THROUGHPUT = "throughput"
    LOW_POWER = "low_power"


class Level(enum.IntEnum):
    """How much a driver understands. It is shown no operation above its level."""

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
    """For how long a model stays loaded. A server's folder passes the last as `keep_loaded`."""

    ALWAYS = "always"
    WHILE_USED = "while used"  # and until its first use
    ON_DEMAND = "on demand"  # it is not even left loaded by its compile
