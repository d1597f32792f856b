"""A scenario is a TOML file in UTF-8. Its times are seconds, and its paths start from its folder.

These keys stand at the top, above the first `[[streams]]`:

| Key | Meaning | Default |
|---|---|---|
| `duration` | Up to a day, and up to 5,000,000 generated arrivals | The longest replay, else 10 |
| `warmup` | Requests for each stream before the clock starts | 3 |
| `seed` | For random inputs and arrivals | 0 |
| `max_miss_rate` | From 0 to 1, for the streams that set none | No limit |
| `devices` | Drivers' names, `module:Class`, or tables of `driver`, `name`, `cores` and `options` | All found |
| `model_memory` | The budget of all workers: bytes, or a size such as `"2G"`. A baseline has none. | The runtime's |
| `version` | Of this format | 1 |

Each `[[streams]]` needs a `name`, a `model` and its `arrivals`, and may have these:

| Key | Meaning |
|---|---|
| `shapes` | The sizes of random inputs, by name. An input whose shape is fixed may be left out. |
| `values` | Inputs by name, each a number, a text or nested lists |
| `inputs` | A .npz file, or a .npy file for a model with one input |
| `priority` | `low`, `medium` (the default) or `high` |
| `timeout` | The time that each request has, from its arrival |
| `max_miss_rate` | The part of its requests that may miss, from 0 to 1 |
| `supersede` | With `true`, a request replaces the stream's waiting one |
| `feed` | Inputs that come from the result that it follows: `{ input = "output" }` |
| `state` | Inputs that come from its own last result, likewise. For a TFLite model's own variables, write `{}`. |
| `turns`, `growing` | The runs in each request, and the inputs whose last axis gets one longer with each |
| `devices`, `preference`, `reduced_precision`, `replicas`, `keep_loaded` | As in `compile` |
| `max_batch`, `pad`, `max_queued`, `signature`, `outputs` | As in `compile` |
| `placement` | Rules, each with a `device` and any of `types`, `first` and `last`. The first that matches holds. |

Streams that agree on the model and on the last three rows share one compiled model, with its queues and batches.
Where there is a choice of devices, plans are measured on the first such stream's inputs before the clock starts. A
rule's `first` and `last` are indices of operations.

Random floats are in [0, 1), and random integers are 0 or 1. In `shapes` and `state`, a `*` in a name stands for any
text. A full name comes first, and then the first pattern that matches.

A size may be a range, such as `{ min = 32, max = 128, step = 32 }`, whose sizes are equally likely. An input that is
in `state` cannot have one. With `pad`, the stream's first request is the sample on which padding is tested. A padded
input of integers is all 1, or all 0 where the padding is 1, so that a mask hides nothing.

| `kind` of `arrivals` | Its keys |
|---|---|
| `periodic` | `rate` (a second), `offset` |
| `poisson` | `rate` |
| `bursts` | `size`, `every`, `offset` |
| `closed` | `callers`, each of which waits for its result, and then for `think` seconds |
| `replay` | `file`, `column` (a heading, or a number from 1), `unit` (`s`, `ms`, `us` or `days`) |
| `after` | `stream`, which has to stand higher in the file, and `every` |

A replayed file is CSV, with commas, semicolons or tabs. It holds seconds from the start, Unix times, or ISO 8601
dates and times. For a spreadsheet's dates as numbers, such as 45658.5, give `unit = "days"`. All but seconds count
from the earliest. A date with the day or the month first is refused, as is a file with no arrival within the
duration. A header is optional, and blank rows and lines that start with `# ` are skipped. With several columns, give
`column`, unless exactly one is headed like a time.
"""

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
        text = None
    if text is None or "\0" in text:  # UTF-16 with no byte-order mark passes for UTF-8 with many zeros
        raise InvalidRequestError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_scenario(path: Path) -> Scenario:
    try:
        scenario = msgspec.convert(_with_plain_words(tomllib.loads(read_text(path))), Scenario)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{path}: {_explain(str(error))}") from None
    if scenario.model_memory is not None:
        bytes_in(f"{path}: model_memory", str(scenario.model_memory))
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
    if re.search(r"\.py(:\w+)?$", stream.model):
        module, _, name = stream.model.partition(":")
        wanted = f"{Path(module).stem}:{name or 'NAME'}"
        raise InvalidRequestError(f'model is {stream.model!r}; name a Function by its module, as in "{wanted}"')
    return model_named(stream.model, scenario.parent)


@contextlib.contextmanager
def blaming(stream: Stream) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"stream {stream.name!r}: {error}") from None


def _with_plain_words(document: Any, key: str = "") -> Any:
    """With the values in `_WORDS` in lower case: the code says `Priority.HIGH`, and everyone writes "Poisson"."""
    if isinstance(document, list):
        return [_with_plain_words(item) for item in document]
    if isinstance(document, dict) and key not in _TABLES_OF_NAMES:
        return {name: _with_plain_words(value, name) for name, value in document.items()}
    return document.lower() if isinstance(document, str) and key in _WORDS else document


# The keys of these are the user's own names, which may be spelt like ours.
_TABLES_OF_NAMES = "options", "shapes", "values", "feed", "state", "pad"
_WORDS: dict[str, list[Any]] = {
    "priority": [each.name.lower() for each in Priority],
    "preference": [each.value for each in Preference],
    "kind": [each.__struct_config__.tag for each in _Table.__subclasses__() if each.__struct_config__.tag],
    "unit": ["s", "ms", "us", "days"],
}


def _explain(message: str) -> str:
    """msgspec's message in the words of TOML, with advice. Its errors have nothing but their text to go by."""
    plain = message.replace("`$.", "`").replace("Object contains unknown field", "unknown key")
    plain = plain.replace("Object missing required field", "missing key")
    advice = _advice_on(message)
    return f"{plain}; {advice}" if advice else plain


def _advice_on(message: str) -> str | None:
    if unknown := re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `(.*)`)?", message):
        return _advice_on_key(unknown[1], place=unknown[2])
    if re.search(r"got `(array|str)` - at `\$\.streams\[\d+\]\.shapes\[.*\]\[\d+\]`", message):
        return "write a size as a number, and a range as { min = 8, max = 128 }"
    if re.search(r"got `object` - at `\$\.streams\[\d+\]\.(shapes|state|feed|pad)\[", message):
        return 'put a name that has a dot in quotes, as in "past.0" = ...'
    if message.endswith(".pad`"):
        return "give each input its value, as in pad = { input_ids = 0 }"
    if message.endswith(".model_memory`"):
        return 'write whole bytes, or a size such as "1.5G"'
    for key, words in _WORDS.items():
        if message.endswith(f".{key}`") or message.startswith(f"Object missing required field `{key}`"):
            return f"expected one of {', '.join(map(str, words))}"
    return None


def _advice_on_key(key: str, *, place: str | None) -> str | None:
    # In TOML, a key that is added at the end of the file belongs to the last stream.
    if place and key in Scenario.__struct_fields__ and key not in Stream.__struct_fields__:
        return "it belongs at the top, above the first [[streams]]"
    if not place and key in Stream.__struct_fields__:
        return "it belongs to a stream, below its [[streams]]"
    known = {each for table in _Table.__subclasses__() for each in table.__struct_fields__}
    likely = difflib.get_close_matches(key.lower(), known - {key}, 1)
    return f"did you mean `{likely[0]}`?" if likely else None
