"""The commands that train."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ktg_fast

from . import options as o
from .console import say, suggest
from .summaries import show_comparison, show_run, show_search

_settings = o.with_options("Settings", o.SETTINGS)
TensorBoardFlag = Annotated[bool, typer.Option("--tensorboard", help="Also write metrics to DIR/tensorboard.")]


def _run(job: Any, *arguments: Any, out: Path, allow_code: bool, tensorboard: bool = False, **options: Any) -> Any:
    from ..training.tensorboard import TensorBoard
    from .progress import showing_progress

    extra = [TensorBoard(out / "tensorboard")] if tensorboard else []
    with showing_progress() as display:
        allowed = o.look_for_code_here(allow_code)
        return job(*arguments, out=out, callbacks=[display, *extra], allow_code=allowed, **o.given(options))


@_settings
def train(
    graph: o.GraphName = "mutual",
    data: o.DataOrInherited = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. Default: runs/ and the graph's name.", callback=o.a_folder)
    ] = None,
    models: o.Models = None,
    nodes: o.Nodes = None,
    loss: Annotated[
        str | None, typer.Option(help="A custom loss for every edge between nodes: package.module:name.")
    ] = None,
    settings: o.SettingsFile = None,
    allow_code: o.AllowCode = False,
    tensorboard: TensorBoardFlag = False,
    **options: Any,
) -> None:
    """Train a graph on all the training data, and report test accuracy."""
    from ..graph.lookup import located, with_loss

    chosen = located(graph, o.typed_models(models), nodes)  # before torch loads, so that a typo fails at once
    for name in o.typed_losses(loss):
        chosen = chosen._replace(graph=with_loss(chosen.graph, name))
    out = out or Path("runs", Path(graph).resolve().stem + ("-winner" if Path(graph, "best.yaml").exists() else ""))
    options |= {"data": data, "settings": settings}
    show_run(_run(ktg_fast.train, chosen, out=out, allow_code=allow_code, tensorboard=tensorboard, **options))
    say(f"The weights and result.json are in {out}. To see more:")
    suggest("report", out)


@_settings
@o.with_options("Strategy", o.STRATEGY)
def search(
    data: o.Data = "digits",
    out: o.Out = Path("runs/search"),
    nodes: Annotated[int | None, typer.Option(help="Default: 3.")] = None,
    target: Annotated[str | None, typer.Option(help="The target's model, or ensemble. Default: resnet32.")] = None,
    models: Annotated[
        str | None, typer.Option(help="The other nodes' choices, separated by commas. Default: the paper's.")
    ] = None,
    losses: Annotated[
        str | None, typer.Option(help="The edges' choices of loss, such as prob-closer,package.module:name.")
    ] = None,
    space: Annotated[
        Path | None, typer.Option(help="A space file, in place of --nodes, --target and --models.")
    ] = None,
    first: Annotated[
        list[str] | None, typer.Option(help="A graph file or preset to try first. Repeat for more.")
    ] = None,
    settings: o.SettingsFile = None,
    workers: Annotated[int | None, typer.Option(help="Processes on this machine. Default: one for each GPU.")] = None,
    storage: Annotated[
        str | None, typer.Option(help="A database URL for the study.", envvar="KTG_FAST_STORAGE")
    ] = None,
    dask: Annotated[str | None, typer.Option(help="A Dask scheduler's address. Its workers run the trials.")] = None,
    allow_code: o.AllowCode = False,
    tensorboard: TensorBoardFlag = False,
    **options: Any,
) -> None:
    """Search for the graph with the best validation accuracy."""
    o.typed_models(target)
    options |= {
        "nodes": nodes,
        "target": target,
        "models": o.typed_models(models) or None,
        "losses": o.typed_losses(losses) or None,
        "space": space,
        "first": first,
    }
    options |= {"settings": settings, "workers": workers, "storage": storage, "dask": dask}
    result = _run(ktg_fast.search, data, out=out, allow_code=allow_code, tensorboard=tensorboard, **options)
    show_search(result)
    say(f"Trial {result.best['number']} won, and is in {out / 'best.yaml'}. To test it, or see more:")
    suggest("compare", out, "--out", f"{out}-compare")
    suggest("report", out)


@_settings
def compare(
    graphs: Annotated[list[str], typer.Argument(help="Searches' folders, graph files or presets.", metavar="GRAPH...")],
    data: o.DataOrInherited = None,
    out: o.Out = Path("runs/compare"),
    seeds: Annotated[int, typer.Option(help="Runs of each graph.")] = 5,
    baselines: Annotated[bool, typer.Option(help="Add training alone, distillation and mutual learning.")] = True,
    parallel: Annotated[int | None, typer.Option(help="Runs at once. Default: follows the device.")] = None,
    settings: o.SettingsFile = None,
    allow_code: o.AllowCode = False,
    tensorboard: TensorBoardFlag = False,
    **options: Any,
) -> None:
    """Retrain graphs over several seeds, beside the known methods, and say which gains are real."""
    options |= {"data": data, "seeds": seeds, "baselines": baselines, "parallel": parallel, "settings": settings}
    show_comparison(_run(ktg_fast.compare, graphs, out=out, allow_code=allow_code, tensorboard=tensorboard, **options))
    suggest("report", out)


@_settings
def distill(
    run: o.Job,
    model: Annotated[str | None, typer.Option(help="The student's. Default: the first member's.")] = None,
    data: o.InheritedData = None,
    out: Annotated[Path | None, typer.Option(help="Default: DIR-distilled.", callback=o.a_folder)] = None,
    temperature: float = 4.0,
    settings: o.SettingsFile = None,
    allow_code: o.AllowCode = False,
    tensorboard: TensorBoardFlag = False,
    **options: Any,
) -> None:
    """Distil a finished run's ensemble into one network."""
    o.typed_models(model)
    out = out or run.resolve().with_name(f"{run.resolve().name}-distilled")
    options |= {"model": model, "data": data, "temperature": temperature, "settings": settings}
    show_run(_run(ktg_fast.distill, run, out=out, allow_code=allow_code, tensorboard=tensorboard, **options))
    say(f"The weights and result.json are in {out}.")
