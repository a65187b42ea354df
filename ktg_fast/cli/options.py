"""Options that several commands share. They arrive as text, and the library checks them as it checks a file's."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import ktg_fast

from ..errors import imported

_FILE_SUFFIXES = {".json", ".yaml", ".yml", ".csv", ".html", ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".zip"}


def a_folder(path: Path | None) -> Path | None:
    """Checks a job's --out."""
    if path and path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
        raise typer.BadParameter(f"a job writes a folder, so leave out {path.suffix}; `export` writes a model's file")
    return path


def a_json_file(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".json", ""):
        raise typer.BadParameter("this writes JSON; end the name in .json")
    return path


Data = Annotated[str, typer.Option(help="A data set's name, an .npz file or a folder of images.")]
InheritedData = Annotated[
    str | None, typer.Option(help="A data set's name, an .npz file or a folder. Default: the job's own.")
]
DataOrInherited = Annotated[
    str | None,
    typer.Option(help="A data set's name, an .npz file or a folder. Default: digits, or the data of GRAPH's search."),
]
Out = Annotated[
    Path, typer.Option(help="The job's folder. The same command on the same folder resumes it.", callback=a_folder)
]
Job = Annotated[Path, typer.Argument(help="A folder that was given as --out.", metavar="DIR")]
GraphName = Annotated[str, typer.Argument(help="A graph file, a preset's name or a search's folder.", metavar="GRAPH")]
Models = Annotated[str | None, typer.Option(help="Models, separated by commas, the target's first.")]
Nodes = Annotated[int | None, typer.Option(help="How many nodes a preset has.")]
SettingsFile = Annotated[Path | None, typer.Option("--settings", help="A settings file. Flags override it.")]
AllowCode = Annotated[
    bool, typer.Option("--allow-code", help="Import the package.module:name models and losses that files name.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]

SETTINGS = {
    "recipe": "auto, accv or eccv: the defaults for all of these. Default: auto, which follows the data and epochs.",
    "epochs": "The schedule scales with it. Default: 200, or 300 (eccv).",
    "batch_size": "Default: the recipe's.",
    "seed": "Default: 0.",
    "device": "auto, cpu, cuda or cuda:N.",
    "precision": "auto, bf16 or fp32. auto is bf16 where the hardware has it.",
    "deterministic": "Make CUDA results repeat bit for bit.",
    "verify": "Before training, check a new GPU and measure supplied teachers. Default: yes.",
    "compile": "Compile the networks' blocks on CUDA. Default: where the job is long enough for it to pay.",
    "kernels": "auto, fused or stock, for the built-in networks on CUDA. Default: whichever is faster on this GPU.",
    "optimizer": "sgd, adamw or another torch.optim class.",
    "lr": "Default: what suits the optimizer and the recipe, and a tenth of that for pretrained models.",
    "momentum": "Default: 0.9.",
    "weight_decay": "Default: 5e-4, or 1e-4 (eccv).",
    "schedule": "step, cosine, polynomial, inverse or constant.",
    "milestones": "Epochs at whose start the rate falls, such as 13,18.",
    "warmup": "Epochs of linear warm-up.",
    "label_smoothing": "Default: 0.",
    "image_size": "Default: follows the data and the models.",
    "augment": "auto, shift, crop or none.",
    "flip": "Mirror images at random. Default: follows the data.",
}
STRATEGY = {
    "trials": "Default: 1,500, or 6,000 for an ensemble or under eccv.",
    "minutes": "Start no trial after this long.",
    "sampler": "random or tpe.",
    "pruner": "halving, hyperband or none.",
    "first_rung": "The first epoch at which trials are cut. Default: 1.",
    "validation": "The share of the training data that ranks trials. Default: 0.1.",
    "shared_seeds": "Give all trials the same starting weights and batch order. Default: yes.",
    "leaders": "How many of the best trials are rerun and keep their weights. Default: 3.",
    "reruns": "Fresh seeds for each leader. Default: 2.",
    "parallel": "Trials at once in each worker. Default: follows the device.",
    "lease": "Seconds of silence after which a worker's trials go to others. Default: 120.",
}
_SWITCHES = {"deterministic", "verify", "compile", "flip", "shared_seeds"}
_METAVARS = {
    name: metavar
    for metavar, names in {
        "INTEGER": "epochs batch_size seed image_size trials first_rung leaders reruns parallel",
        "NUMBER": "lr momentum weight_decay warmup label_smoothing minutes validation lease",
        "EPOCHS": "milestones",
    }.items()
    for name in names.split()
}


def with_options(panel: str, helps: dict[str, str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command that takes **options a flag for each of `helps`."""

    def add(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, text in helps.items():
            metavar = "" if name in _SWITCHES else _METAVARS.get(name, "NAME")
            option = typer.Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)
            kind = Annotated[bool | None, option] if name in _SWITCHES else Annotated[str | None, option]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
            command.__annotations__[name] = kind
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return add


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def look_for_code_here(allowed: bool) -> bool:
    """A console script, unlike `python -m`, does not import from the working directory."""
    if allowed and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return allowed


def _typed(text: str | None, register: Callable[[str], None]) -> list[str]:
    """Code that the user names on the command line needs no further permission."""
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    for name in names:
        if look_for_code_here(":" in name):
            register(name)
    return names


def typed_models(text: str | None) -> list[str]:
    return _typed(text, lambda name: ktg_fast.register_model(name, imported("model", name, allowed=True)))


def typed_losses(text: str | None) -> list[str]:
    return _typed(text, lambda name: ktg_fast.register_edge_loss(name, imported("loss", name, allowed=True)))
