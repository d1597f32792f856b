"""The scenario file."""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from nnsched._errors import Error, InvalidRequestError
from nnsched._graph import Operation
from nnsched._model_names import model_named
from nnsched._options import Preference, Priority
from nnsched._sizes import bytes_in

_DAY = 24 * 3600
Seconds = Annotated[float, Meta(ge=0, le=_DAY)]
Period = Annotated[float, Meta(gt=0, le=_DAY)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]
Count = Annotated[int, Meta(ge=1, le=100_000)]
Whole = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Periodic(_Table, frozen=True, tag_field="kind", tag="periodic"):
    rate: Rate
    offset: Seconds = 0.0


class Poisson(_Table, frozen=True, tag_field="kind", tag="poisson"):
    rate: Rate


class Bursts(_Table, frozen=True, tag_field="kind", tag="bursts"):
    size: Count
    every: Period
    offset: Seconds = 0.0


class Closed(_Table, frozen=True, tag_field="kind", tag="closed"):
    callers: Count = 1
    think: Seconds = 0.0


class Replay(_Table, frozen=True, tag_field="kind", tag="replay"):
    file: str
    column: str | Count | None = None
    unit: Literal["s", "ms", "us", "days"] | None = None


class After(_Table, frozen=True, tag_field="kind", tag="after"):
    stream: str
    every: Count = 1


class DeviceEntry(_Table, frozen=True):
    driver: str
    name: str | None = None
    cores: list[int] | None = None
    options: dict[str, Any] = {}


class Rule(_Table, frozen=True):
    """Puts on `device` the operations that meet all its conditions."""

    device: str
    types: tuple[str, ...] | None = None
    first: Whole = 0
    last: Whole | None = None

    def covers(self, operation: Operation) -> bool:
        in_range = self.first <= operation.index and (self.last is None or operation.index <= self.last)
        return in_range and (self.types is None or operation.type in self.types)


class Range(_Table, frozen=True):
    """The sizes from `min` to `max`, of which each request draws one."""

    min: Whole
    max: Whole
    step: Count = 1

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)


class Stream(_Table, frozen=True):
    name: str
    model: str
    arrivals: Periodic | Poisson | Bursts | Closed | Replay | After
    shapes: dict[str, list[Whole | Range]] = {}
    values: dict[str, Any] = {}
    inputs: str | None = None
    priority: Literal["low", "medium", "high"] = "medium"
    timeout: Period | None = None
    supersede: bool = False
    max_miss_rate: Share | None = None
    devices: tuple[str, ...] | None = None
    placement: tuple[Rule, ...] = ()
    preference: Preference = Preference.LATENCY
    reduced_precision: bool = False
    max_batch: Count = 1
    pad: dict[str, bool | int | float] = {}
    max_queued: Count = 1024
    replicas: Count | None = None
    keep_loaded: bool = False
    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    feed: dict[str, str] = {}
    state: dict[str, str] | None = None
    turns: Count | None = None
    growing: tuple[str, ...] = ()


class Scenario(_Table, frozen=True):
    streams: Annotated[list[Stream], Meta(min_length=1)]
    version: Literal[1] = 1
    duration: Period | None = None
    warmup: Annotated[int, Meta(ge=0, le=1000)] = 3
    seed: Whole = 0
    max_miss_rate: Share | None = None
    devices: list[str | DeviceEntry] | None = None
    model_memory: int | str | None = None

    @property
    def budget(self) -> int | None:
        return None if self.model_memory is None else bytes_in("model_memory", str(self.model_memory))

    def limit_of(self, stream: Stream) -> float | None:
        return self.max_miss_rate if stream.max_miss_rate is None else stream.max_miss_rate

    def has_deadline(self, stream: Stream) -> bool:
        return any(each.timeout for each in self.chain_from(stream))

    def chain_from(self, first: Stream) -> list[Stream]:
        """It, and the streams that start from its results, however indirectly."""
        chain = {first.name: first}
        for stream in self.streams:
            if isinstance(stream.arrivals, After) and stream.arrivals.stream in chain:
                chain[stream.name] = stream
        return list(chain.values())


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequestError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_scenario(path: Path) -> Scenario:
    try:
        scenario = msgspec.convert(_with_plain_words(tomllib.loads(read_text(path))), Scenario)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{path}: {_explain(str(error))}") from None
    names = [stream.name for stream in scenario.streams]
    for name in names:
        if not name.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", name) or names.count(name) > 1:
            raise InvalidRequestError(f"{path}: a stream has the name {name!r}; each needs a printable one of its own")
    for place, stream in enumerate(scenario.streams):
        with blaming(stream):
            _check_links(stream, names[:place])
            _check_ranges(stream)
    return scenario


def _check_links(stream: Stream, earlier: list[str]) -> None:
    if isinstance(stream.arrivals, After):
        if stream.arrivals.stream not in earlier:
            raise InvalidRequestError(f"it is after {stream.arrivals.stream!r}; expected a stream above it, {earlier}")
    elif stream.feed:
        raise InvalidRequestError('`feed` needs arrivals = { kind = "after", stream = ... }')
    if stream.growing and not stream.turns:
        raise InvalidRequestError("`growing` needs `turns`")


def _check_ranges(stream: Stream) -> None:
    for name, shape in stream.shapes.items():
        for size in shape:
            if isinstance(size, Range) and size.min > size.max:
                raise InvalidRequestError(f"shapes gives {name!r} a `min` of {size.min}, above its `max` of {size.max}")


def beside(scenario: Path, name: str) -> Path:
    """A file that a scenario names."""
    return scenario.parent / Path(name).expanduser()


def model_of(stream: Stream, scenario: Path) -> object:
    """Its path, or the Python object that it names."""
    return model_named(stream.model, scenario.parent)


@contextlib.contextmanager
def blaming(stream: Stream) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"stream {stream.name!r}: {error}") from None


def _with_plain_words(document: Any, key: str = "") -> Any:
    """The code says `Priority.HIGH`, and everyone says "Poisson"."""
    if isinstance(document, list):
        return [_with_plain_words(item) for item in document]
    if isinstance(document, dict) and key not in ("options", "shapes", "values", "feed", "state", "pad"):
        return {name: _with_plain_words(value, name) for name, value in document.items()}
    return document.lower() if isinstance(document, str) and key in _WORDS else document


_WORDS: dict[str, list[Any]] = {
    "priority": [each.name.lower() for each in Priority],
    "preference": [each.value for each in Preference],
    "kind": [each.__struct_config__.tag for each in _Table.__subclasses__() if each.__struct_config__.tag],
    "unit": ["s", "ms", "us"],
}


def _explain(message: str) -> str:
    message = message.replace("`$.", "`").replace("Object contains unknown field", "unknown key")
    message = message.replace("Object missing required field", "missing key")
    if unknown := re.match("unknown key `(.*?)`", message):
        keys = {key for table in _Table.__subclasses__() for key in table.__struct_fields__}
        if likely := difflib.get_close_matches(unknown[1].lower(), keys - {unknown[1]}, 1):
            return f"{message}; did you mean `{likely[0]}`?"
    if re.search(r"got `(array|str)` - at `streams\[\d+\]\.shapes\[.*\]\[\d+\]`", message):
        return f"{message}; write a size as a number, and a range as {{ min = 8, max = 128 }}"
    if re.search(r"got `object` - at `streams\[\d+\]\.(shapes|state|feed|pad)\[", message):
        return f'{message}; put a name that has a dot in quotes, as in "past.0" = ...'
    for key, words in _WORDS.items():
        if message.endswith(f".{key}`") or message.startswith(f"missing key `{key}`"):
            return f"{message}; expected one of {', '.join(map(str, words))}"
    return message
