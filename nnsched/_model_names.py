"""A model as a command line or a scenario names it: a file, or "module:name" for an object such as a `Function`."""

import os
import pkgutil
import re
import sys
from pathlib import Path

from nnsched._errors import InvalidModelError, describe


def model_named(text: str, folder: Path) -> object:
    """Both start from that folder. A file comes first, since a name may have a colon."""
    path = folder / os.path.expanduser(text)
    if os.path.lexists(path) or not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        return path
    import_also_from(folder)
    try:
        return pkgutil.resolve_name(text)
    except (Exception, SystemExit) as error:  # a script that is imported may read its command line, and exit
        raise InvalidModelError(f"{text} is no file, and cannot be imported: {describe(error)}") from None


def import_also_from(folder: Path) -> None:
    """Last, so that no file there hides a module that is installed. Workers get the same path."""
    entry = os.path.abspath(folder)
    if entry not in sys.path:
        sys.path.append(entry)
