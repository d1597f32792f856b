"""A sequence belongs to one version, and moves only with a request that succeeds."""

import asyncio
import time

import numpy as np
import pytest

from nnsched._serve.inference.exchange import RefusedError
from nnsched._serve.inference.sequences import Sequences
from tests.graphs import parse
from tests.inference.direct import connection

STATE = """sequence_batching { max_sequence_idle_microseconds: 9000000000
    state { input_name: 's' output_name: 't' dims: 1 } }"""
SHOWN = f"{STATE} output {{ name: 'y' }} output {{ name: 't' }}"


def digits(base):
    """It appends the digit at `x` to its state. The engine rejects one that is over 9."""
    text = """(int64[1] x, int64[1] s) => (int64[1] y, int64[1] t) {
        d = Gather(all, x)  m = Mul(s, base)  t = Add(m, d)  y = Identity(t) }"""
    return parse(text, all=np.arange(10), base=np.int64(base))


async def step(direct, digit, *, key=1, start=False, end=False, **options):
    flags = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return (await direct.infer({"x": np.int64([digit])}, **flags, **options))["y"][0]


async def outcomes(*calls):
    found = await asyncio.gather(*calls, return_exceptions=True)
    return ["refused" if isinstance(each, RefusedError) else each for each in found]


@pytest.mark.parametrize("config", [STATE, SHOWN])
async def test_a_refused_request_neither_moves_nor_starts_nor_ends_its_sequence(direct, config):
    """All are sent at once, as on a stream."""
    await direct.load(digits(10), config)
    assert await outcomes(
        step(direct, 99, start=True),
        step(direct, 1),
        step(direct, 1, start=True),
        step(direct, 99),
        step(direct, 99, start=True),
        step(direct, 99, end=True),
        step(direct, 2, start=True, outputs={"absent": {}}),
        step(direct, 2, outputs={"y": {"shared_memory_region": "absent"}}),
        step(direct, 2, deadline_us=1),
        step(direct, 2, key=[]),
        step(direct, 3, end=True),
        step(direct, 4),
    ) == ["refused", "refused", 1, *["refused"] * 7, 13, "refused"]
    assert not len(direct.service.inferences.sequences)


async def test_a_state_that_is_listed_as_an_output_is_given_too(direct):
    await direct.load(digits(10), SHOWN)
    await step(direct, 1, start=True)
    assert await direct.infer({"x": np.int64([2])}, sequence_id=1) == {"y": [12], "t": [12]}


async def test_each_version_has_its_own_and_one_keeps_to_the_version_that_it_began_on(direct):
    await direct.load(digits(10), STATE)
    await step(direct, 1, key="old", start=True)
    await direct.load(digits(100), f"{STATE} version_policy {{ all {{}} }}", version=2)
    assert [await step(direct, 1, start=True, version=each) for each in "12"] == [1, 1]
    assert [await step(direct, 2, version=each) for each in ("1", "2", "")] == [12, 102, 10202]
    assert await outcomes(step(direct, 2, key="old"), step(direct, 2, key="old", version="2")) == [12, "refused"]
    assert [await step(direct, 3, key="old", start=True), await step(direct, 4, key="old")] == [3, 304]
    assert len(direct.service.inferences.sequences) == 3


@pytest.mark.parametrize(("kind", "expected"), [("int32", -3), ("uint32", 2**32 - 3), ("uint64", 2**33 - 3)])
async def test_a_narrow_control_gets_the_low_bits_of_the_id(direct, kind, expected):
    control = "sequence_batching { control_input { name: 'x' control { kind: CONTROL_SEQUENCE_CORRID } } }"
    await direct.load(parse(f"({kind}[1] x) => ({kind}[1] y) {{ y = Identity(x) }}"), control)
    assert await direct.infer({}, sequence_id=2**33 - 3, sequence_start=True) == {"y": [expected]}


async def test_they_are_freed_when_idle_and_one_client_cannot_take_them_all(direct):
    await direct.load(digits(10), STATE)
    sequences = direct.service.inferences.sequences = Sequences(most=6)
    assert await outcomes(*(step(direct, 1, key=key, start=True) for key in (1, 2, 3))) == [1, 1, "refused"]
    assert await step(direct, 5, key=2, start=True) == 5  # which takes no further place
    assert await step(direct, 1, key=4, start=True, connection=connection()) == 1
    assert [sequences.expire(time.monotonic() + seconds) or len(sequences) for seconds in (1000, 9001)] == [3, 0]


async def test_one_whose_answer_cannot_be_delivered_ends_rather_than_going_on_wrongly(direct):
    text = "(int64[1] x, int64[1] s) => (int64[N] y, int64[1] t) { t = Add(s, x)  y = Expand(t, x) }"
    await direct.load(parse(text), STATE)
    await step(direct, 1, start=True)
    with pytest.raises(RefusedError, match="classification has .* its sequence has ended"):
        await step(direct, 200_000, outputs={"y": {"classification": 200_000}})
    assert await outcomes(step(direct, 1)) == ["refused"]
