"""The command that shows or empties the cache."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from nnsched._cli.options import Json, print_json
from nnsched._errors import InvalidRequestError
from nnsched._text import printable


def cache(
    action: Annotated[
        Literal["show", "clear"], typer.Argument(help="Show its folder and size, or delete all its entries.")
    ] = "show",
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="FOLDER", help="The cache's folder. Default: nnsched in your cache folder."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show or clear the cache of compiled models.

    It is safe to clear at any time. Models that are open go on working, and the next compile of each is slower.
    """
    from nnsched import _cache

    folder = folder or _cache.default_folder()
    store = _cache.Cache(folder)
    try:
        if action == "clear":
            store.clear()
        sizes = store.sizes().values()
    except OSError as error:
        raise InvalidRequestError(f"cannot {action} the cache in {folder}: {error.strerror}") from None
    if as_json:
        print_json({"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes)})
    else:
        print(f"{printable(str(folder))}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB")
