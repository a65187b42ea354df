"""What goes wrong in a search: a trial, the journal, the database's URL, the file system's locks."""

import errno
import json
import shutil
import traceback
from unittest.mock import Mock

import optuna
import pytest
import torch
from torch import nn

import ktg_fast
from ktg_fast import Epoch, InputError, KtgError, Objective, Step, StorageError, preset, register_edge_loss, search
from ktg_fast.searching.worker import MOST_ERRORS, Worker

from .parts import TINY, colours, tiny
from .test_search import OPTIONS, SMALL, hard


def raising(error):
    def loss(source, destination, labels):
        raise error

    return loss


def space_with(loss, **more):
    edges = [{"from": "label", "to": name, "gate": "through"} for name in "ab"]
    edges += [{"from": "a", "to": "b", "gate": "cutoff"}, {"from": "b", "to": "a", "gate": ["through", "linear"]}]
    return {"nodes": {name: {"model": TINY} for name in "ab"}, "losses": loss, "edges": edges, **more}


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda source, destination, labels: source.logits @ destination.logits, "RuntimeError: mat1 and mat2"),
        (raising(KeyError("width")), "KeyError: 'width'"),
        (raising(InputError("not this pair")), "not this pair"),
        (raising(torch.OutOfMemoryError()), "does not fit the device"),
    ],
)
def test_a_trial_that_raises_fails_alone(tmp_path, loss, reason):
    register_edge_loss("odd", loss)
    options = OPTIONS | {"pruner": "none", "reruns": 0, "parallel": 3}
    result = search(hard(), tmp_path / "mixed", space=space_with(["odd", "prob-closer"]), **options)
    sound = search(hard(), tmp_path / "sound", space=space_with(["prob-closer"]), **options)
    assert [reason in trial["reason"] for trial in result.trials if trial["state"] == "FAIL"] == [True, True]
    assert [(x["graph"], x["value"]) for x in sorted(result.leaders, key=lambda x: str(x["graph"]))] == [
        (x["graph"], x["value"]) for x in sorted(sound.leaders, key=lambda x: str(x["graph"]))
    ]
    assert "and 1 more failed" in ktg_fast.report(tmp_path / "mixed").read_text()


def test_a_model_that_raises_in_training_or_as_a_teacher(tmp_path):
    class Brittle(nn.Sequential):
        def forward(self, x):
            assert len(x) != 32, "a full batch"
            return super().forward(x)

    models = {"sound": tiny, "brittle": lambda num_classes: Brittle(*tiny(num_classes))}
    options = OPTIONS | {"nodes": 2, "trials": 16, "reruns": 0, "first": ["distillation"]}
    for trial in search(hard(), tmp_path, models=models, **options).trials:
        brittle = any(node["model"] == "brittle" for node in trial["graph"]["nodes"].values())
        assert ("a full batch" in trial.get("reason", "")) == brittle


def test_a_graph_that_is_too_large_does_not_slow_the_rest(tmp_path, monkeypatch):
    register_edge_loss("odd", raising(torch.OutOfMemoryError()))
    limits, run = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda worker: (limits.append(worker.limit), run(worker)))
    search(hard(), tmp_path, space=space_with(["odd", "prob-closer"]), parallel=3, reruns=0, **OPTIONS)
    assert limits[0].now == 3


@pytest.mark.parametrize(("error", "count"), [(ValueError("no"), MOST_ERRORS), (torch.AcceleratorError("no"), 1)])
def test_many_errors_in_a_row_or_a_spent_device_stop_the_search(tmp_path, error, count):
    register_edge_loss("odd", raising(error))
    space = space_with(["odd"])
    space["edges"][-1]["weight"] = list(range(1, 30))
    with pytest.raises(InputError, match=r"the search has stopped.*Error: no"):
        search(hard(), tmp_path, space=space, parallel=1, **OPTIONS)
    assert [trial["state"] for trial in ktg_fast.status(tmp_path).trials] == ["FAIL"] * count


@pytest.mark.parametrize("kind", [Step, Epoch])
def test_a_callbacks_error_ends_the_search_and_fails_no_trial(tmp_path, kind):
    def stop(event):
        if isinstance(event, kind) and event.run == "trial 2":
            raise LookupError

    with pytest.raises(LookupError):
        search(hard(), tmp_path, trials=4, callbacks=[stop], **SMALL)
    assert "FAIL" not in {trial["state"] for trial in search(hard(), tmp_path, trials=4, **SMALL).trials}


@pytest.mark.parametrize("options", [{}, {"direction": "minimize"}, {"directions": ["maximize", "minimize"]}], ids=str)
def test_a_study_that_the_objective_cannot_serve(options):
    objective = Objective(hard(), nodes=1, models={"plain": tiny}, epochs=1, batch_size=8)
    study = optuna.create_study(**options)
    for call in (objective, lambda trial: objective.score(preset("independent", ["plain"]), trial)):
        with pytest.raises(InputError, match='direction="maximize"'):
            study.optimize(call, n_trials=1)


DAMAGE = {
    "zeros": lambda line: bytes(len(line)),
    "binary": lambda line: line[:9] + b"\xff\xfe" + line[11:],
    "cut": lambda line: line[:30],
    "a key": lambda line: line.replace(b"op_code", b"op_cude"),
    "a number": lambda line: b"7",
    "an attribute": lambda line: line.replace(b'"graph"', b'"grape"'),
}


def test_damage_inside_the_journal_is_named(tmp_path):
    whole = search(hard(), tmp_path / "whole", trials=5, **SMALL)
    lines = (tmp_path / "whole/study.journal").read_bytes().split(b"\n")
    middle = [k for k, line in enumerate(lines) if b'"graph"' in line][2]
    for name, k in [*((name, middle) for name in DAMAGE), ("zeros", len(lines) - 2)]:
        journal = shutil.copytree(tmp_path / "whole", tmp_path / f"{name}{k}") / "study.journal"
        journal.write_bytes(b"\n".join([*lines[:k], DAMAGE[name](lines[k]), *lines[k + 1 :]]))
        with pytest.raises(StorageError, match=r"study\.journal: is damaged") as caught:
            search(hard(), journal.parent, trials=5, **SMALL)
        if name == "zeros":
            assert f"in line {k + 1}" in str(caught.value)
            journal.write_bytes(b"\n".join([*lines[:k], b""]))
            assert search(hard(), journal.parent, trials=5, **SMALL).trials == whole.trials


@pytest.mark.parametrize(
    "rest",
    [
        "u:Qx1@Qx2?Qx3@db/x",
        "u:Qx1@Qx2/Qx3@db/x",
        "u:Qx1@Qx2#Qx3@db/x",
        "u:Qx1@Qx2:Qx3@db/x",
        "u:Qx1@Qx2",
        "u:Qx1/Qx2",
        "u/Qx1@db/x",
        "u;Qx1@db/x",
        "Qx1@db/x",
        "db:5432/x?password=Qx1@Qx2",
        "db/x?password=Qx1&Qx2=Qx3",
        "u:Qx1%40Qx2@db/x",
    ],
)
def test_no_part_of_a_password_is_shown(tmp_path, monkeypatch, caplog, rest):
    psycopg = pytest.importorskip("psycopg")

    def refuse(*arguments, **options):
        raise psycopg.OperationalError(f"{arguments} {options}: Connection refused")

    monkeypatch.setattr(psycopg, "connect", refuse)
    with pytest.raises(KtgError, match="--storage: ") as caught:
        search(hard(), tmp_path / "search", storage=f"postgresql://{rest}", **SMALL)
    assert "Qx" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not (tmp_path / "search").exists()


def test_a_copied_folder_gets_its_own_study_and_a_moved_one_keeps_it(tmp_path):
    def run(name, trials):
        return search(hard(), tmp_path / name, trials=trials, storage=f"sqlite:///{tmp_path}/db", **options)

    def study(name):
        return json.loads((tmp_path / name / "job.json").read_text())["study"]

    options = SMALL | {"reruns": 1, "leaders": 2, "pruner": "none"}
    first, name = run("first", 3), study("first")
    for copy in ("early", "late", "restored"):
        shutil.copytree(tmp_path / "first", tmp_path / copy)
    assert len(run("early", 6).trials) == 6 and study("early") != name
    assert run("first", 3) == first
    (tmp_path / "first").rename(tmp_path / "moved")
    assert run("moved", 8).trials[:3] == first.trials and study("moved") == name
    assert run("late", 3).trials == first.trials and study("late") != name
    shutil.rmtree(tmp_path / "restored/trials")
    assert run("restored", 3).best == first.best and ktg_fast.Classifier.load(tmp_path / "restored", allow_code=True)
    assert len(run("moved", 8).trials) == 8


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_refused_at_the_start(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, "not here")))
    graph = preset("independent", [TINY])
    for job in (
        lambda: search(hard(), tmp_path, **SMALL),
        lambda: ktg_fast.train(graph, colours(), tmp_path, **OPTIONS),
        lambda: ktg_fast.compare(graph, colours(), tmp_path, **OPTIONS),
    ):
        with pytest.raises(StorageError, match="cannot lock files"):
            job()
    assert not (tmp_path / "job.json").exists()
