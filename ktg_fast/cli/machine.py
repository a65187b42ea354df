"""The commands that look at this machine."""

from pathlib import Path
from typing import Annotated, Any

import typer

from . import options as o
from .console import say, table


def doctor(device: o.Device = "auto") -> None:
    """Print versions, and run the checks against plain PyTorch with which a job on a new GPU starts."""
    from ..bench.machine import describe
    from ..engine.verification import checks, fault_of
    from ..hardware import pick_device, pick_precision

    chosen = pick_device(device)
    table("This machine", ("", ""), describe(chosen).items())
    precision, failed = pick_precision("auto", chosen), False
    for name in checks(chosen, precision):
        fault = fault_of(chosen, precision, name)
        say(f"{name}: FAILED: {fault}" if fault else f"{name}: ok", "red" if fault else None)
        failed |= bool(fault)
    raise typer.Exit(int(failed))


@o.with_options("Settings", o.SETTINGS)
def bench(
    graph: o.GraphName = "mutual",
    data: Annotated[str | None, typer.Option(help="Default: random 32×32 images of 100 classes.")] = None,
    models: o.Models = None,
    nodes: o.Nodes = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps in an epoch of random images.")] = 20,
    rounds: Annotated[int, typer.Option(min=1, help="Timed epochs for each contender.")] = 3,
    out: Annotated[
        Path | None, typer.Option(help="Also write the timings to this JSON file.", callback=o.a_json_file)
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Write trace.json, beside --out, for Perfetto.")] = False,
    settings: o.SettingsFile = None,
    allow_code: o.AllowCode = False,
    **options: Any,
) -> None:
    """Time a graph's epoch and loss against the published eager loop and tuned stock PyTorch."""
    from ..bench.api import bench as run
    from ..files import write_record
    from ..graph.lookup import graph_from

    chosen = graph_from(graph, o.typed_models(models), nodes)
    trace = (out or Path("bench.json")).with_name("trace.json") if profile else None
    record = run(chosen, data, settings, steps, rounds, trace, o.look_for_code_here(allow_code), o.given(options))
    for work, timings in record["timings"].items():
        rows = [
            (
                name,
                f"{1e3 * t['median']:.4g}",
                f"{1e3 * t['spread']:.2g}",
                f"{t['median'] / timings['ours']['median']:.2f}x",
            )
            for name, t in timings.items()
        ]
        table(
            f"One {work}, on {record['machine']['device']}",
            ("", "median, ms", "spread, ms", "ours is faster by"),
            rows,
        )
    if out:
        write_record(out, record)
    for path in filter(None, (out, trace)):
        say(f"wrote {path}")
