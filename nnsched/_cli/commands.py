"""The commands, and how they print."""

import importlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import typer

from nnsched import _cache
from nnsched._api.arguments import load_options
from nnsched._api.blocking import BlockingRuntime
from nnsched._api.device import configure
from nnsched._api.source import model_data, model_name
from nnsched._cli import arrays, execute
from nnsched._cli.devices import Devices, devices_named
from nnsched._connection import PlanReport, check_model
from nnsched._errors import InvalidRequestError
from nnsched._graph import ValueInfo
from nnsched._model_names import model_named
from nnsched._options import Preference
from nnsched._text import format_table, printable, printable_json

_LARGE_COMMANDS = "load", "serve", "status"  # each is a function in the module of its name

app = typer.Typer(
    help="Run neural networks across devices, with deadlines and priorities.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's file, or module:name of a Function.")]
Files = Annotated[list[str] | None, typer.Option("--input", help="FILE.npz, FILE.npy or NAME=FILE.npy.")]
Shapes = Annotated[list[str] | None, typer.Option("--shape", help="NAME=1x3x320x320, for a random input.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]
Signature = Annotated[str | None, typer.Option(help="Which of a TFLite model's to use.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback()
def _set_up() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"


@app.command()
def devices(device: Devices = None, as_json: Json = False) -> None:
    """List the devices that the installed drivers find, or those that are named."""
    with BlockingRuntime(devices_named(device)) as runtime:
        found = runtime.devices
    if as_json:
        _print_json({"devices": [{"name": name, **msgspec.to_builtins(info)} for name, info in found.items()]})
        return
    rows = [
        (name, info.type, ", ".join(info.formats), info.level.name, info.status, info.version)
        for name, info in found.items()
    ]
    print(format_table([("device", "type", "formats", "level", "status", "version"), *rows]))


@app.command()
def validate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model's file.")],
    device: Annotated[list[str] | None, typer.Option(help="module:Class of a driver that is not installed.")] = None,
    signature: Signature = None,
    as_json: Json = False,
) -> None:
    """Check a model, and show the lowest level and opsets that it needs, with what forces each. It runs no model."""
    configs = [configure(each)[0] for each in devices_named(device) or ()]
    found = check_model(model_data(model, model_name(model), load_options(signature)), configs)
    if as_json:
        _print_json({"level": found.level.name, "opsets": found.opsets, "reasons": found.reasons, "notes": found.notes})
    else:
        print(found)


@app.command()
def plan(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    device: Devices = None,
    preference: Preference = Preference.LATENCY,
    reduced_precision: Annotated[
        bool, typer.Option("--reduced-precision", help="Allow bfloat16 and the like.")
    ] = False,
    signature: Signature = None,
    no_cache: NoCache = False,
    as_json: Json = False,
) -> None:
    """Show how a model is split into steps, and why. --input or --shape gives a sample to measure with."""
    source = model_named(model, Path())
    with BlockingRuntime(devices_named(device), cache_dir=None if no_cache else ...) as runtime:
        options = {"preference": preference, "reduced_precision": reduced_precision, "signature": signature}
        compiled = runtime.compile(source, **options)
        if files or shapes:
            compiled = runtime.compile(source, sample=_inputs(files, shapes, compiled.inputs), **options)
        steps = compiled.plan
    if as_json:
        _print_json({"plan": _plan_fields(steps)})
    else:
        print(steps)


@app.command()
def run(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    output: Annotated[Path | None, typer.Option(help="Write the outputs to this .npz file.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds allowed for the request.")] = None,
    device: Devices = None,
    signature: Signature = None,
    no_cache: NoCache = False,
    as_json: Json = False,
) -> None:
    """Run a model once, and print its plan, outputs and timing."""
    source = model_named(model, Path())
    with BlockingRuntime(devices_named(device), cache_dir=None if no_cache else ...) as runtime:
        compiled = runtime.compile(source, signature=signature)
        result = compiled.run(_inputs(files, shapes, compiled.inputs), timeout=timeout)
    if output:
        arrays.write_outputs(output, result)

    timing = result.timing
    spans = {name: getattr(timing, name) for name in ("total", "fenced", "queued", "on_device")}
    outputs = {
        name: {"dtype": str(info.dtype), "shape": result[name].shape if isinstance(result[name], np.ndarray) else None}
        for name, info in compiled.outputs.items()
    }
    if as_json:
        _print_json(
            {"plan": _plan_fields(compiled.plan), "outputs": outputs, "timing": spans | {"steps": timing.steps}}
        )
        return
    described = [(name, str(each["dtype"]), str(each["shape"])) for name, each in outputs.items()]
    times = [(name.replace("_", " "), seconds) for name, seconds in spans.items()]
    times += [(f"step {number} on {step.device}", step.end - step.start) for number, step in enumerate(timing.steps)]
    print(compiled.plan, end="\n\n")
    print(format_table([("output", "dtype", "shape"), *described]), end="\n\n")
    print(format_table([("time", "ms"), *((name, f"{seconds * 1000:.2f}") for name, seconds in times)]))


def add_large_commands(asked: str | None = None) -> None:
    """Each imports as much as all the others do. So only the one that was `asked` for is added, or all for the help."""
    known = {each.name or each.callback.__name__ for each in app.registered_commands if each.callback}
    for name in [asked] if asked and asked in _LARGE_COMMANDS else [] if asked in known else _LARGE_COMMANDS:
        if name not in known:
            app.command()(getattr(importlib.import_module(f"nnsched._cli.{name}"), name))


@app.command(
    "exec",
    help=execute.SUMMARY,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "allow_interspersed_args": False, "ignore_unknown_options": True},
)
def _execute(context: typer.Context) -> None:
    """For the list of commands. `main` usually takes a shorter way there."""
    execute.execute(context.args)


@app.command()
def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument()] = "show",
    folder: Annotated[Path | None, typer.Option("--dir", help="Default: the user's cache folder.")] = None,
    as_json: Json = False,
) -> None:
    """Show or clear the cache of plans and compiled steps."""
    store = _cache.Cache(folder := folder or _cache.default_folder())
    try:
        if action == "clear":
            store.clear()
        sizes = store.sizes().values()
    except OSError as error:
        raise InvalidRequestError(f"cannot {action} the cache in {folder}: {error.strerror}") from None
    if as_json:
        _print_json({"folder": str(folder), "entries": len(sizes), "bytes": sum(sizes)})
    else:
        print(f"{printable(str(folder))}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB")


def _inputs(files: list[str] | None, shapes: list[str] | None, expected: Mapping[str, ValueInfo]) -> dict[str, Any]:
    if files and shapes:
        raise InvalidRequestError("--shape is for random inputs, so it cannot go with --input")
    return arrays.read_inputs(files, expected) if files else arrays.random_inputs(shapes or [], expected)


def _plan_fields(plan: PlanReport) -> dict[str, Any]:
    fields = ("device", "after", "threads", "reason", "from_cache", "subgraph", "operations")
    first, *replicas = (
        [{field: getattr(step, field) for field in fields} for step in steps] for steps in (plan.steps, *plan.replicas)
    )
    return {
        "steps": first,
        "replicas": replicas,
        "basis": plan.basis,
        "trials": plan.trials,
        "failures": plan.failures,
        "unused": plan.unused,
    }


def _print_json(document: dict[str, Any]) -> None:
    print(printable_json(msgspec.json.format(msgspec.json.encode(document).decode())))
