"""The pages that guide a contributor name files that exist, and leave no package out."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def names_in(page):
    return set(re.findall(r"`([\w./]+)`", (ROOT / page).read_text()))


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_exists(page):
    paths = [name for name in names_in(page) if "/" in name or name.startswith("_")]
    missing = [path for path in paths if not (ROOT / ("nnsched" if path.startswith("_") else "") / path).exists()]
    assert paths and not missing


def test_the_architecture_names_every_private_package():
    packages = {path.parent.name for path in ROOT.glob("nnsched/_*/__init__.py")}
    assert packages <= names_in("docs/architecture.md")


def test_the_scheduler_lists_all_its_modules():
    folder = ROOT / "nnsched/_scheduling"
    modules = {path.name for path in folder.glob("[!_]*.py")}
    assert set(re.findall(r"\w+\.py", (folder / "__init__.py").read_text())) == modules
