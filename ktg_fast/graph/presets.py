"""Known methods as ordinary graphs. The first model is the target's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import InputError, unknown
from .schema import ENSEMBLE, LABEL, MAX_NODES, Graph

Document = dict[str, Any]
TEMPERATURE = 4


def _labelled(nodes: Document, *more: Document, taught: Sequence[str] | None = None) -> Document:
    return {"nodes": nodes, "edges": [*({"from": LABEL, "to": name} for name in taught or nodes), *more]}


def _numbered(prefix: str, models: Sequence[str]) -> Document:
    return {f"{prefix}{i if len(models) > 1 else ''}": {"model": model} for i, model in enumerate(models, 1)}


def student_of(student: str, teachers: Document, **terms: object) -> Document:
    edges = [{"from": name, "to": "student", "weight": 1 / len(teachers), **terms} for name in teachers]
    return _labelled({"student": {"model": student}, **teachers}, *edges, taught=["student"])


def _independent(models: Sequence[str]) -> Document:
    return _labelled(_numbered("net", models)) | ({"target": ENSEMBLE} if len(models) > 1 else {})


def _bagging(models: Sequence[str]) -> Document:
    members = _numbered("member", models)
    return {
        "stages": {name: _labelled({name: node}) | {"bootstrap": True} for name, node in members.items()},
        "nodes": {name: {**node, "stage": name} for name, node in members.items()},
        "target": ENSEMBLE,
        "edges": [],
        "ensemble": {"combine": "probabilities"},
    }


def _distillation(models: Sequence[str]) -> Document:
    return student_of(models[0], _numbered("teacher", models[1:]), temperature=TEMPERATURE)


def _attention_transfer(models: Sequence[str]) -> Document:
    graph = student_of(models[0], _numbered("teacher", models[1:]), prob="none", attention="closer")
    return graph | {"attention": {"metric": "l2"}}  # unlike mse, its scale does not depend on the map's size


def _mutual(models: Sequence[str]) -> Document:
    nodes = _numbered("net", models)
    pairs = itertools.permutations(nodes, 2)
    return _labelled(nodes, *({"from": a, "to": b, "weight": 1 / (len(nodes) - 1)} for a, b in pairs))


def _chain(prefix: str, temperature: float) -> Callable[[Sequence[str]], Document]:
    """The last model learns alone, and each stage's student is the next one's frozen teacher."""

    def build(models: Sequence[str]) -> Document:
        stages: Document = {}
        graph = _labelled({"student": {"model": models[-1]}})
        for number, (teacher, student) in enumerate(itertools.pairwise(reversed(models)), 1):
            stages[f"{prefix}{number}"] = graph
            teachers = {"teacher": {"model": teacher, "stage": f"{prefix}{number}"}}
            graph = student_of(student, teachers, temperature=temperature)
        return {"stages": stages, **graph}

    return build


class Preset(NamedTuple):
    summary: str
    build: Callable[[Sequence[str]], Document]
    models: tuple[str, ...]
    least_nodes: int = 2


PRESETS = {
    "independent": Preset("Each network learns from the labels alone", _independent, ("resnet32",), 1),
    "bagging": Preset("Separate runs on bootstrap samples, then combined", _bagging, ("resnet32",) * 3),
    "distillation": Preset("Frozen teachers' softened outputs", _distillation, ("resnet32", "resnet110")),
    "attention-transfer": Preset("Frozen teachers' attention maps", _attention_transfer, ("resnet32", "resnet110")),
    "mutual": Preset("Deep mutual learning: every network teaches every other", _mutual, ("resnet32",) * 2),
    "born-again": Preset("Each generation learns from the last", _chain("generation", 1), ("resnet32",) * 3),
    "teacher-assistant": Preset(
        "A large teacher reaches the student through smaller ones",
        _chain("step", TEMPERATURE),
        ("resnet20", "resnet56", "resnet110"),
    ),
}
_ALIASES = {
    "alone": "independent",
    "kd": "distillation",
    "knowledge-distillation": "distillation",
    "at": "attention-transfer",
    "dml": "mutual",
    "mutual-learning": "mutual",
    "deep-mutual-learning": "mutual",
}


def preset(name: str, models: Sequence[str] = (), nodes: int | None = None) -> Graph:
    """A known method for `models`, the target's first. The last model repeats until there are `nodes`."""
    key = name.lower().replace("_", "-")
    if (chosen := PRESETS.get(_ALIASES.get(key, key))) is None:
        raise InputError(unknown("graph file or preset", name, PRESETS))
    if nodes is None:
        nodes = len(models) if len(models) > 1 else len(chosen.models)
    if not max(chosen.least_nodes, len(models)) <= nodes <= MAX_NODES:
        raise InputError(f"{name}: takes {max(chosen.least_nodes, len(models))} to {MAX_NODES} nodes here, not {nodes}")
    models = list(models or chosen.models)[:nodes]
    return Graph.from_dict(chosen.build(models + models[-1:] * (nodes - len(models))), place=name)
