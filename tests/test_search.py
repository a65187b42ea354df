"""One worker's search."""

import gc
import itertools
import json
import signal
import threading
import weakref
import wsgiref.util
from dataclasses import replace

import optuna
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ktg_fast
from ktg_fast import DivergedError, Ended, Epoch, InputError, Interrupted, Objective, SearchProgress, Space, search
from ktg_fast.engine.slot import Slot
from ktg_fast.searching.pruning import Pruner
from ktg_fast.searching.strategy import Strategy
from ktg_fast.training.fitting import fit

from .parts import DROPPING, LINEAR, TINY, cli, colours, colours_file, dropping, same_weights, tiny, weights_of
from .replaying import Replaying
from .test_space import drawn

OPTIONS = {"recipe": "accv", "epochs": 3, "batch_size": 32, "allow_code": True, "schedule": "cosine", "device": "cpu"}
SMALL = OPTIONS | {"target": TINY, "models": [TINY, DROPPING], "nodes": 2, "reruns": 0, "validation": 0.25}


def hard():
    return colours(train=128, classes=16)


def study_in(folder):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "study.journal")))
    return optuna.load_study(study_name=json.loads((folder / "job.json").read_text())["study"], storage=storage)


def epochs_by_run(events):
    runs = {}
    for event in events:
        if isinstance(event, Epoch):
            runs.setdefault(event.run, []).append((event.losses, event.nodes))
    return runs


def test_a_search_from_the_command_line_to_its_retrained_winner(tmp_path, device):
    data, out = colours_file(tmp_path, train=128, classes=16), tmp_path / "search"
    command = (
        "search --data",
        data,
        "--out",
        out,
        f"--target {TINY} --models {TINY} --trials 24 --epochs 3 --batch-size 8 --schedule cosine",
        "--validation 0.3 --device",
        device,
    )
    output = cli(*command)
    stored = json.loads((out / "result.json").read_text())
    assert [trial["number"] for trial in stored["trials"]] == list(range(24)) and stored["format"] == 2
    assert {(t["state"], t["epochs"]) for t in stored["trials"]} == {("PRUNED", 1), ("PRUNED", 2), ("COMPLETE", 3)}
    complete = sorted((t for t in stored["trials"] if t["state"] == "COMPLETE"), key=lambda t: -t["value"])
    assert {leader["number"] for leader in stored["leaders"]} == {t["number"] for t in complete[:3]}
    assert len(stored["reruns"]) == 6 and stored["best"]["mean"] == max(leader["mean"] for leader in stored["leaders"])
    assert [(row["epoch"], row["trials"] > 0) for row in stored["agreement"]] == [(1, True), (2, True)]
    assert {int(path.name) for path in (out / "trials").iterdir()} == {leader["number"] for leader in stored["leaders"]}
    assert ktg_fast.Graph.load(out / "best.yaml").to_dict() == stored["best"]["graph"]
    assert f"Trial {stored['best']['number']} won" in output and "finished; trial" in cli("status", out)

    journal = (out / "study.journal").read_bytes()
    assert f"Trial {stored['best']['number']} won" in cli(*command)
    assert len(study_in(out).trials) == 24 and (out / "study.journal").read_bytes().startswith(journal)
    cli("train", out / "best.yaml", "--allow-code --epochs 1 --data", data, "--out", tmp_path / "run")
    assert "accuracy" in cli("evaluate", out, "--allow-code")


def test_the_search_never_reads_the_test_split_nor_trains_on_validation(tmp_path):
    data, seen = hard(), {True: set(), False: set()}

    def watched(num_classes):
        module = tiny(num_classes)
        module.register_forward_pre_hook(
            lambda m, x: (
                seen[m.training].update(int(v) for v in (x[0] * 255).round().sum((1, 2, 3))) if len(x[0]) > 8 else None
            )
        )
        return module

    def forbidden(size):
        raise AssertionError("the test split was read")

    events = []
    options = SMALL | {
        "target": "m",
        "models": {"m": watched},
        "augment": "none",
        "first": ["distillation"],
        "trials": 3,
    }
    search(replace(data, read_test=forbidden), tmp_path, callbacks=[events.append], **options)
    assert "teacher m" in epochs_by_run(events)
    assert len(seen[True]) > 90 and len(seen[False] - seen[True]) > 30 and len(seen[True]) <= 96


def test_a_trial_is_the_same_alone_and_among_others(tmp_path, device):
    options = SMALL | {
        "target": DROPPING,
        "nodes": 3,
        "trials": 6,
        "pruner": "none",
        "leaders": 6,
        "deterministic": True,
        "device": device,
    }
    alone, crowded = [], []
    search(hard(), tmp_path / "alone", parallel=1, callbacks=[alone.append], **options)
    search(hard(), tmp_path / "crowded", parallel=4, callbacks=[crowded.append], **options)
    order = [[event.run for event in events if isinstance(event, Epoch)] for events in (alone, crowded)]
    assert order[0] != order[1] and epochs_by_run(alone) == epochs_by_run(crowded)
    for number in range(6):
        assert same_weights(*(weights_of(tmp_path / name / "trials" / str(number)) for name in ("alone", "crowded")))


def test_trials_at_once_do_not_race_and_capture_once_for_each_slot(tmp_path, monkeypatch):
    executor = Replaying()
    monkeypatch.setattr("ktg_fast.training.runtime.executor_for", lambda *_, **__: executor)
    space = {"nodes": {"a": {"model": DROPPING}, "b": {"model": DROPPING}}, "gates": ["through", "linear"]}
    with executor:
        result = search(
            colours(train=40), tmp_path, space=space, trials=8, parallel=2, reruns=0, **OPTIONS | {"epochs": 2}
        )
    assert len(result.trials) == 8 and executor.captured == 4


def test_trial_k_is_the_kth_draw_and_a_larger_budget_carries_on(tmp_path):
    first = search(hard(), tmp_path, trials=4, **SMALL)
    with pytest.raises(InputError, match=r"strategy.first_rung was 1, and is now 2"):
        search(hard(), tmp_path, trials=9, first_rung=2, **SMALL)
    with (tmp_path / "study.journal").open("ab") as journal:
        journal.write(b'{"op_code":5,"worker_id":"cut off in mid-')
    second = search(hard(), tmp_path, trials=9, parallel=3, **SMALL)
    expected = drawn(Space.of_papers(2, TINY, [TINY, DROPPING]), most=9).values()
    assert second.trials[:4] == first.trials and [trial["graph"] for trial in second.trials] == [
        graph.to_dict() for graph in expected
    ]
    assert len(study_in(tmp_path).trials) == 9


def test_it_stops_when_the_space_or_the_time_is_used_up(tmp_path):
    result = search(hard(), tmp_path / "space", trials=50, **SMALL | {"nodes": 1})
    assert result.used_up and len(result.trials) == 2
    assert len(search(hard(), tmp_path / "time", trials=50, minutes=1e-9, **SMALL).trials) == 1


def test_trials_share_their_seeds_and_reruns_do_not(tmp_path):
    def first_losses(name, **options):
        events = []
        space = {
            "nodes": {"a": {"model": TINY}},
            "edges": [{"from": "label", "to": "a", "gate": "through", "weight": [1, 1.000001]}],
        }
        search(hard(), tmp_path / name, space=space, pruner="none", callbacks=[events.append], **OPTIONS | options)
        return {run: round(history[0][0][0], 2) for run, history in epochs_by_run(events).items()}

    shared, own = first_losses("shared", precision="fp32"), first_losses("own", shared_seeds=False, reruns=0)
    assert shared["trial 0"] == shared["trial 1"] and own["trial 0"] != own["trial 1"]
    assert (
        shared["trial 0, rerun 1"] == shared["trial 1, rerun 1"] not in (shared["trial 0"], shared["trial 0, rerun 2"])
    )


def test_a_trial_that_diverges_fails_alone(tmp_path):
    space = {"nodes": {"a": {"model": TINY}, "wild": {"model": TINY, "training": {"lr": 1e9, "weight_decay": 1000}}}}
    space["edges"] = [
        {"from": "wild", "to": "a", "gate": ["through", "cutoff"]},
        {"from": "label", "to": "wild", "gate": "through"},
    ]
    options = OPTIONS | {"batch_size": 16, "pruner": "none", "reruns": 0, "parallel": 3}
    result = search(hard(), tmp_path / "some", space=space, **options)
    assert {(len(trial["graph"]["nodes"]), trial["state"]) for trial in result.trials} == {(1, "COMPLETE"), (2, "FAIL")}
    assert all(
        'node "wild" diverged in epoch 1' in trial["reason"] for trial in result.trials if trial["state"] == "FAIL"
    )
    with pytest.raises(DivergedError, match="no trial finished"):
        search(hard(), tmp_path / "all", space={"nodes": {"wild": space["nodes"]["wild"]}}, **options)


def test_running_out_of_memory_lowers_the_number_at_once(tmp_path, monkeypatch, caplog):
    alive = weakref.WeakSet()

    class Cramped(Slot):
        def __init__(self, *arguments):
            gc.collect()
            if len(alive) >= room:
                raise torch.OutOfMemoryError
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr("ktg_fast.engine.pool.Slot", Cramped)
    room = 4
    result = search(hard(), tmp_path / "cramped", trials=10, parallel=5, **SMALL)
    assert len(result.trials) == 10 and {trial["state"] for trial in result.trials} <= {"COMPLETE", "PRUNED"}
    assert "out of device memory; running" in caplog.text
    room = 0
    with pytest.raises(InputError, match="does not fit the device"):
        search(hard(), tmp_path / "hopeless", trials=10, parallel=2, **SMALL)


def test_memory_is_flat_over_completed_pruned_and_failed_trials(tmp_path):
    held = []

    def measure(event):
        if event in (Ended("trial 70"), Ended("trial 220")):
            gc.collect()
            kinds = [type(thing) for thing in gc.get_objects()]
            held.append((kinds.count(torch.Tensor), kinds.count(Slot), threading.active_count()))

    nodes = {name: {"model": LINEAR} for name in "abc"}
    nodes["c"]["training"] = {"lr": 1e9, "weight_decay": 1000}
    space = {"nodes": nodes, "temperatures": [1, 2, 4], "edges": [{"from": "label", "to": "c", "gate": "through"}]}
    space["edges"] += [{"from": "c", "to": to, "gate": ["cutoff", "through"], "temperature": 1} for to in "ab"]
    space["edges"] += [{"from": source, "to": "c", "gate": "cutoff"} for source in "ab"]
    options = OPTIONS | {"epochs": 2, "batch_size": 8, "parallel": 1, "reruns": 0}
    result = search(colours(train=48, classes=8), tmp_path, space=space, trials=230, callbacks=[measure], **options)
    assert {trial["state"] for trial in result.trials} == {"COMPLETE", "PRUNED", "FAIL"}
    (tensors, slots, threads), later = held
    assert later[0] < tensors + 100 and later[1] == slots and later[2] <= threads + 1


@pytest.mark.parametrize("strategy", [{"sampler": "tpe"}, {"pruner": "hyperband"}, {"first_rung": 2}], ids=str)
def test_other_strategies(tmp_path, strategy):
    """TPE starts after ten trials, and learns from those that have ended, so only one runs at a time."""
    result = search(hard(), tmp_path, trials=24, first=["alone", "mutual"], **SMALL | strategy | {"parallel": 1})
    keys = [trial.user_attrs["key"] for trial in study_in(tmp_path).trials]
    assert len(set(keys)) == 24 and [len(trial["graph"]["edges"]) for trial in result.trials[:2]] == [1, 4]
    pruned = {trial["epochs"] for trial in result.trials if trial["state"] == "PRUNED"}
    assert pruned == {2} if "first_rung" in strategy else pruned
    at_random = drawn(Space.of_papers(2, TINY, [TINY, DROPPING]), most=24)
    assert (set(keys[2:]) <= set(at_random)) == ("sampler" not in strategy)


def outcomes(result):
    return [(trial["state"], trial["epochs"], trial["value"]) for trial in result.trials]


def test_hyperband_spares_some_trials_that_halving_cuts_and_its_brackets_follow_the_seed(tmp_path):
    options = SMALL | {"trials": 24, "epochs": 5, "batch_size": 8}
    halving = search(hard(), tmp_path / "halving", **options)
    first, second = (search(hard(), tmp_path / name, pruner="hyperband", **options) for name in "ab")
    assert outcomes(first) == outcomes(second) != outcomes(halving)
    strategy = Strategy(pruner="hyperband")
    brackets, others = ([Pruner(strategy, 5, seed).bracket(k) for k in range(24)] for seed in (0, 1))
    assert brackets != others and set(brackets) == {0, 1, 2, 3}
    assert all(trial["epochs"] >= [1, 2, 4, 5][bracket] for trial, bracket in zip(first.trials, brackets, strict=True))
    assert any(trial["epochs"] < 2**bracket for trial, bracket in zip(halving.trials, brackets, strict=True))
    assert {trial["epochs"] for trial in first.trials if trial["state"] == "PRUNED"} >= {1, 2}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.sets(st.integers(0, 7)))
def test_a_verdict_is_optunas_for_trials_in_turn_however_many_are_late(values, late):
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.SuccessiveHalvingPruner(1, 2))
    for value in values:
        (trial := study.ask()).report(value, 1)
        goes_on = not trial.should_prune()
    trials, pruner = study.trials, Pruner(Strategy(), 2, 0)
    assert pruner.verdict(trials[-1], trials, ()) is goes_on
    for number in (late := late & set(range(len(values) - 1))):
        trials[number].intermediate_values = {}
    assert pruner.verdict(trials[-1], trials, late) in (goes_on, late or None)


@pytest.mark.parametrize("pruner", ["halving", "hyperband"])
def test_one_seed_gives_one_search_however_many_trials_run_at_once_and_whenever_it_is_stopped(tmp_path, pruner):
    def interrupt(event):
        if isinstance(event, Epoch) and event.run.startswith("trial") and next(epochs) % 9 == 0:
            signal.raise_signal(signal.SIGINT)

    options, epochs = SMALL | {"trials": 20, "epochs": 5, "batch_size": 8, "pruner": pruner}, itertools.count(1)
    expected = outcomes(search(hard(), tmp_path / "one", parallel=1, **options))
    assert outcomes(search(hard(), tmp_path / "many", parallel=7, **options)) == expected
    for parallel in (6, 1, 4):
        with pytest.raises(Interrupted):
            search(hard(), tmp_path / "stopped", parallel=parallel, callbacks=[interrupt], **options)
    assert outcomes(search(hard(), tmp_path / "stopped", parallel=2, **options)) == expected


def test_a_trial_that_waits_for_one_that_nobody_runs_gives_way_to_it(tmp_path, monkeypatch):
    def cramped(runtime, run):
        if run.name == "trial 0" and not failed:
            failed.append(run.name)
            raise torch.OutOfMemoryError
        return fit(runtime, run)

    failed, expected = [], outcomes(search(hard(), tmp_path / "one", trials=5, parallel=1, **SMALL))
    monkeypatch.setattr("ktg_fast.searching.worker.fit", cramped)
    assert outcomes(search(hard(), tmp_path / "two", trials=5, parallel=2, **SMALL)) == expected and failed


def test_a_seven_node_search_gives_an_estimate_from_its_first_epoch(tmp_path):
    events = []
    result = search(hard(), tmp_path, trials=3, parallel=1, callbacks=[events.append], **SMALL | {"nodes": 7})
    assert max(len(trial["graph"]["nodes"]) for trial in result.trials) == 7
    first = next(event for event in events if isinstance(event, SearchProgress))
    assert first.finished == 0 and first.seconds_left > 0


def test_an_ensemble_search_picks_among_the_six_losses(tmp_path):
    options = {"target": "ensemble", "models": ["abn_resnet8"], "nodes": 3, "epochs": 1, "batch_size": 32, "reruns": 0}
    result = search(colours(train=40, side=16), tmp_path, trials=8, **options)
    edges = [edge for trial in result.trials for edge in trial["graph"]["edges"] if edge["from"] != "label"]
    assert len({(edge.get("prob"), edge.get("attention")) for edge in edges}) == 6
    assert result.graph.attention.windows == (3, 5, 7) and result.graph.target == "ensemble"
    assert ktg_fast.Settings.load(tmp_path / "settings.yaml").recipe == "auto"


def test_an_objective_for_an_own_study():
    objective = Objective(
        hard(), nodes=2, models={"plain": tiny, "dropping": dropping}, epochs=3, batch_size=8, lr=0.5, recipe="accv"
    )
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.MedianPruner(1)
    )
    study.optimize(objective, n_trials=8)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"} and len(
        study.best_trial.intermediate_values
    ) == 3
    assert objective.score(ktg_fast.Graph.from_dict(study.best_trial.user_attrs["graph"])) == pytest.approx(
        study.best_value, abs=0.1
    )


def test_the_study_opens_in_optuna_dashboard(tmp_path):
    dashboard = pytest.importorskip("optuna_dashboard")
    search(hard(), tmp_path, trials=3, **SMALL)
    request = {"PATH_INFO": "/api/studies/0"}
    wsgiref.util.setup_testing_defaults(request)
    page = json.loads(b"".join(dashboard.wsgi(study_in(tmp_path)._storage)(request, lambda *_: None)))
    assert len(page["trials"]) == 3 and "aux1/model" in {param["name"] for param in page["trials"][0]["params"]}


def test_a_finished_search_stays_finished_and_leaves_other_folders_alone(tmp_path):
    first = search(hard(), tmp_path, trials=500, minutes=0.01, **SMALL)
    (tmp_path / "trials" / "0-distilled").mkdir()
    assert search(hard(), tmp_path, trials=500, minutes=0.01, **SMALL) == first
    assert (tmp_path / "trials" / "0-distilled").exists()
    assert (
        len(search(hard(), tmp_path, trials=len(first.trials) + 2, minutes=99, **SMALL).trials) == len(first.trials) + 2
    )
