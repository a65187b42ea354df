"""The commands that show graphs and jobs."""

from pathlib import Path
from typing import Annotated

import typer

import ktg_fast

from . import options as o
from .console import say, table
from .summaries import show_comparison, show_run, show_search


def status(folder: o.Job) -> None:
    """Show a job's leaders or result, also while it runs."""
    from ..jobs import RESULT, divergence, read_job

    kind, finished = read_job(folder)["kind"], (folder / RESULT).exists()
    if kind == "search":
        from .progress import search_line

        result = ktg_fast.status(folder)
        show_search(result)
        say(f"finished; trial {result.best['number']} won" if result.best else search_line(result.progress))
    elif kind == "compare" and (comparison := ktg_fast.Comparison.read(folder)):
        show_comparison(comparison)
    elif kind == "train" and finished:
        show_run(ktg_fast.TrainResult.read(folder))
    elif reason := divergence(folder):
        say(f"failed: {reason}", "red")
    else:
        from ..training.records import read_metrics

        history = read_metrics(folder)
        say(f"not finished: epoch {history[-1].epoch} of {history[-1].epochs}" if history else "no result yet")


def report(
    folder: o.Job, out: Annotated[Path | None, typer.Option(help="An .html file. Default: DIR/report.html.")] = None
) -> None:
    """Write one self-contained page about a run, a search or a comparison, also while it runs."""
    say(f"wrote {ktg_fast.report(folder, out)}")


def draw(
    graph: Annotated[
        str, typer.Argument(help="A graph file, a preset, or a run's or search's folder.", metavar="GRAPH")
    ],
    out: Annotated[Path, typer.Option(help="An .svg, .png or .dot file.")] = Path("graph.svg"),
    models: o.Models = None,
    nodes: o.Nodes = None,
) -> None:
    """Draw a graph. A run's or a search's folder adds each node's accuracy."""
    from ..graph.lookup import graph_from

    chosen = graph_from(graph, models.split(",") if models else (), nodes) if models or nodes else graph
    say(f"wrote {ktg_fast.draw(chosen, out)}")


def preset(
    name: Annotated[str | None, typer.Argument(help="A method or a recipe. Leave it out to list them.")] = None,
    models: o.Models = None,
    nodes: o.Nodes = None,
) -> None:
    """Print a known method as a graph file, or a paper's recipe as a settings file, ready to edit."""
    from ..graph import PRESETS
    from ..graph.documents import to_yaml
    from ..resolving.recipes import RECIPES

    if name is None:
        rows = [(key, ", ".join(chosen.models), chosen.summary) for key, chosen in PRESETS.items()]
        table("Methods, for train, compare and draw", ("name", "default models", ""), rows)
        table(
            "Recipes, for --recipe",
            ("name", ""),
            [("auto", "The default: chosen from the data's size and the epochs")]
            + [(key, to_yaml(values).strip()) for key, values in RECIPES.items()],
        )
    elif name.lower() in RECIPES:
        # Commented out, because a value that is set no longer follows --epochs or the image size.
        say(
            f"recipe: {name.lower()}\n" + "\n".join(f"# {key}: {value}" for key, value in RECIPES[name.lower()].items())
        )
    else:
        say(ktg_fast.preset(name, [m.strip() for m in models.split(",")] if models else (), nodes).to_yaml().rstrip())
