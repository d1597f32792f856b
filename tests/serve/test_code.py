"""A server runs code only where its owner allows."""

import pytest

import nnsched
from nnsched import UnsupportedError
from nnsched._api import arguments
from nnsched._graph import LoadOptions
from nnsched.driver import FUNCTION, WholeFormat
from tests.serving import ThreadedServer


@pytest.fixture(scope="module")
def strict():
    with ThreadedServer() as server:
        yield server


@pytest.mark.parametrize("claimed", [FUNCTION, WholeFormat(name="python", title="a harmless file", runs_code=False)])
async def test_a_programs_word_on_a_format_counts_for_nothing(strict, claimed, monkeypatch):
    monkeypatch.setattr(arguments, "load_options", lambda *_, **__: LoadOptions(format=claimed))
    async with nnsched.Runtime.connect(strict.path) as runtime:
        with pytest.raises(UnsupportedError, match="--allow-code"):
            await runtime.compile(b"a pickle")
