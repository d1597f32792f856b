"""The package's version has one source."""

import re
import tomllib
from pathlib import Path

import nnsched


def test_the_build_takes_the_version_from_the_package():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert "version" not in settings["project"]
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "nnsched.__version__"}


def test_the_version_can_be_read_where_the_dependencies_are_not_installed():
    source = Path(nnsched.__file__).read_text()
    assert re.findall(r'(?m)^__version__ = "(\d+\.\d+\.\d+)"', source) == [nnsched.__version__]
