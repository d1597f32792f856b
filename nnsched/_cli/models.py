"""The commands that take one model: `run`, `plan` and `validate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnsched._cli.options import Devices, Json, devices_named, print_json
from nnsched._errors import InvalidRequestError
from nnsched._options import Preference
from nnsched._text import format_table

if TYPE_CHECKING:
    from nnsched._connection import PlanReport
    from nnsched._graph import ValueInfo

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A model's file, or module:name of a Function. The module is imported, and may be in the current folder.",
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]FILE",
        help="Read inputs from a file; repeat it for each. Give FILE.npz with arrays named after the inputs, "
        "NAME=FILE.npy, or FILE.npy for a model with one input.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="Use a random input of this shape, such as x=1x3x320x320. Repeat it for each input whose shape the model "
        "leaves free. It cannot go with --input.",
    ),
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache of compiled models.")]
Signature = Annotated[
    str | None, typer.Option(metavar="NAME", help="The signature to use, for a TFLite model that has several.")
]


def run(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the outputs to this .npz file.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Fail if the request takes longer than this. Compiling does not count."),
    ] = None,
    device: Devices = None,
    signature: Signature = None,
    no_cache: NoCache = False,
    as_json: Json = False,
) -> None:
    """Run a model once.

    It prints the plan, the type and shape of each output, and where the time went. Without --input, the inputs are
    random. It starts a runtime of its own, and uses no server.
    """
    import numpy as np

    from nnsched._api.blocking import BlockingRuntime
    from nnsched._cli import arrays
    from nnsched._model_names import model_named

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
        print_json({"plan": _plan_fields(compiled.plan), "outputs": outputs, "timing": spans | {"steps": timing.steps}})
        return
    described = [(name, str(each["dtype"]), str(each["shape"])) for name, each in outputs.items()]
    times = [(name.replace("_", " "), seconds) for name, seconds in spans.items()]
    times += [(f"step {number} on {step.device}", step.end - step.start) for number, step in enumerate(timing.steps)]
    print(compiled.plan, end="\n\n")
    print(format_table([("output", "dtype", "shape"), *described]), end="\n\n")
    print(format_table([("time", "ms"), *((name, f"{seconds * 1000:.2f}") for name, seconds in times)]))


def plan(
    model: Model,
    files: Files = None,
    shapes: Shapes = None,
    device: Devices = None,
    preference: Annotated[Preference, typer.Option(help="What to tune the model for.")] = Preference.LATENCY,
    reduced_precision: Annotated[
        bool,
        typer.Option("--reduced-precision", help="Let devices compute in a less exact type, such as bfloat16."),
    ] = False,
    signature: Signature = None,
    no_cache: NoCache = False,
    as_json: Json = False,
) -> None:
    """Show which device runs each part of a model, and why.

    --input or --shape gives a sample, on which the devices are timed and their answers compared. Engines on the CPU are
    timed against each other only if you name them with --device.
    """
    from nnsched._api.blocking import BlockingRuntime
    from nnsched._model_names import model_named

    source = model_named(model, Path())
    with BlockingRuntime(devices_named(device), cache_dir=None if no_cache else ...) as runtime:
        options = {"preference": preference, "reduced_precision": reduced_precision, "signature": signature}
        compiled = runtime.compile(source, **options)
        if files or shapes:
            compiled = runtime.compile(source, sample=_inputs(files, shapes, compiled.inputs), **options)
        steps = compiled.plan
    if as_json:
        print_json({"plan": _plan_fields(steps)})
    else:
        print(steps)


def validate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model's file.")],
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="DRIVER", help="The module:Class of a driver that is not installed, for its own format."),
    ] = None,
    signature: Signature = None,
    as_json: Json = False,
) -> None:
    """Check a model's file, without running it.

    It shows the lowest level and opsets that the model needs, and what forces each. It exits with 1 if the model is not
    valid.
    """
    from nnsched._api.arguments import load_options
    from nnsched._api.device import configure
    from nnsched._api.source import model_data, model_name
    from nnsched._connection import check_model

    configs = [configure(each)[0] for each in devices_named(device) or ()]
    found = check_model(model_data(model, model_name(model), load_options(signature)), configs)
    if as_json:
        print_json({"level": found.level.name, "opsets": found.opsets, "reasons": found.reasons, "notes": found.notes})
    else:
        print(found)


def _inputs(files: list[str] | None, shapes: list[str] | None, expected: Mapping[str, "ValueInfo"]) -> dict[str, Any]:
    from nnsched._cli import arrays

    if files and shapes:
        raise InvalidRequestError("--shape is for random inputs, so it cannot go with --input")
    return arrays.read_inputs(files, expected) if files else arrays.random_inputs(shapes or [], expected)


def _plan_fields(plan: "PlanReport") -> dict[str, Any]:
    fields = ("device", "after", "threads", "reason", "from_cache", "subgraph", "operations")

    def described(step: object) -> dict[str, Any]:
        return {field: getattr(step, field) for field in fields}

    return {
        "steps": [described(step) for step in plan.steps],
        "replicas": [[described(step) for step in replica] for replica in plan.replicas],
        "basis": plan.basis,
        "trials": plan.trials,
        "failures": plan.failures,
        "unused": plan.unused,
    }
