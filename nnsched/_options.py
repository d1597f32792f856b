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
