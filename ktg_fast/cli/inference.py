"""The commands that use a finished run."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import ktg_fast

from ..figures import percent
from . import options as o
from .console import say

NodeName = Annotated[str | None, typer.Option(help="A node's name, or ensemble. Default: the target.")]
Precision = Annotated[str, typer.Option(help="fp32, bf16 or auto.")]


def _load(folder: Path, node: str | None, allow_code: bool, **options: Any) -> "ktg_fast.Classifier":
    return ktg_fast.Classifier.load(folder, node, allow_code=o.look_for_code_here(allow_code), **options)


def evaluate(
    folder: o.Job,
    data: o.InheritedData = None,
    node: NodeName = None,
    device: o.Device = "auto",
    precision: Precision = "auto",
    allow_code: o.AllowCode = False,
) -> None:
    """Measure a node or the ensemble on a test split."""
    found = _load(folder, node, allow_code, device=device, precision=precision).evaluate(data)
    say(f"accuracy {percent(found['accuracy'])} on {found['images']:,} images (split: {found['split']})")


def predict(
    folder: o.Job,
    pictures: Annotated[list[Path], typer.Argument(help="Picture files, or folders of them.")],
    node: NodeName = None,
    top: Annotated[int, typer.Option(min=1, help="Classes to list for each picture.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each picture.")] = False,
    device: o.Device = "auto",
    precision: Precision = "auto",
    allow_code: o.AllowCode = False,
) -> None:
    """Classify pictures."""
    from ..data.dataset import printable

    classifier = _load(folder, node, allow_code, device=device, precision=precision)
    for path, probabilities in classifier.predict(pictures):
        values, indices = probabilities.topk(min(top, len(probabilities)))
        best = {classifier.classes[i]: p for i, p in zip(indices.tolist(), values.tolist(), strict=True)}
        if as_json:
            say(json.dumps({"picture": str(path), "class": next(iter(best)), "probabilities": best}))
        else:
            say(f"{printable(path)}: " + ", ".join(f"{name} ({percent(p)})" for name, p in best.items()))


def export(
    folder: o.Job,
    out: Annotated[
        Path | None, typer.Option(help="A .safetensors or .onnx file. Default: DIR/model.safetensors.")
    ] = None,
    node: NodeName = None,
    allow_code: o.AllowCode = False,
) -> None:
    """Write a node or the ensemble as safetensors or ONNX, with its class names and preprocessing."""
    out = out or folder / "model.safetensors"
    _load(folder, node, allow_code, device="cpu").export(out)
    say(f"wrote {out}")
