"""Custom edge losses and penalties: their gradients, parameters, options and names, and what they cost the step."""

import copy
import functools
import importlib
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ktg_fast
from ktg_fast import Engine, GraphLoss, InputError, Interrupted, NodeView, Step, register_edge_loss, register_penalty
from ktg_fast.engine.cpu import CpuExecutor
from ktg_fast.loss import terms

from .custom_terms import Hint, feature_gap, gap
from .parts import TINY, cli, colours, colours_file, graph_of, relative_error, same_weights, tiny, weights_of
from .replaying import Replaying
from .test_search import study_in

HERE = "tests.custom_terms:"
QUICK = {"epochs": 2, "batch_size": 16, "allow_code": True, "precision": "fp32"}
SGD = {"lr": 0.05, "momentum": 0.9, "nesterov": False, "weight_decay": 0}


def pair(*edges, nodes=None):
    return graph_of(nodes or {"a": TINY, "b": TINY}, "label a", "label b", *edges)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, source, destination, labels):
        return (self.scale * destination.logits - source.logits).square().mean(1)


def tying(source, destination, labels):
    return (source.parameters["0.weight"] - destination.parameters["0.weight"]).square().sum()


def views_of(modules, x):
    found = []
    for module in modules:
        layers, h = {}, x
        for name, layer in module.named_children():
            layers[name] = h = layer(h.clone())
        found.append(NodeView(h, layers["2"], {name: layers[name] for name in "02"}, module, module))
    return found


@pytest.mark.parametrize("executor", [Replaying, CpuExecutor])
@pytest.mark.parametrize(
    ("loss", "keys", "replayed"),
    [
        (gap, {"temperature": 2, "options": {"power": 3}, "gate": "correct"}, True),
        (feature_gap, {"gate": "linear", "weight": 3}, True),
        (Hint, {"options": {"scale": 0.5}}, True),
        (Scaled(), {}, True),
        (tying, {}, False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_steps_match_a_plain_loop_and_only_reading_weights_stops_the_replay(executor, loss, keys, replayed):
    torch.manual_seed(0)
    register_edge_loss("mine", copy.deepcopy(loss))
    register_penalty("small", lambda node, labels: 0.1 * node.features.abs().mean())
    graph = pair(("b a", {"loss": "mine", **keys}), "a b", nodes={"a": {}, "b": {"penalty": "small"}})
    modules, batches, labels, chosen = [tiny(4), tiny(4)], torch.rand(5, 6, 3, 8, 8), torch.arange(6) % 4, executor()
    twins = copy.deepcopy(modules)
    watching = chosen if executor is Replaying else torch.enable_grad()
    with watching, Engine(graph, modules, batches[0], SGD, precision="fp32", executor=chosen) as engine:
        start = copy.deepcopy(engine.terms.state_dict())
        for step, x in enumerate(batches, 1):
            engine.step(x, labels, step / 5)
        found = engine.losses()
    assert executor is CpuExecutor or chosen.captured == 2 * replayed

    register_edge_loss("mine", copy.deepcopy(loss))
    plain = GraphLoss(graph, examples=views_of(copy.deepcopy(twins), batches[0]))
    plain.custom.load_state_dict(start)
    optimizer = torch.optim.SGD(nn.ModuleList([*twins, plain]).parameters(), **SGD)
    for step, x in enumerate(batches, 1):
        views = views_of(twins, x)
        features = [{None: view.features, **view.layers} for view in views]
        out = plain([view.logits for view in views], labels, progress=step / 5, features=features, modules=twins)
        optimizer.zero_grad()
        out.total.backward()
        optimizer.step()
    assert relative_error(found, out.per_edge) < 1e-4 and found[2] > 0
    for ours, theirs in zip([*modules, engine.terms], [*twins, plain.custom], strict=True):
        for mine, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert relative_error(mine, wanted) < 1e-4
    assert all(not torch.equal(value, start[key]) for key, value in engine.terms.state_dict().items())


@pytest.mark.parametrize("loss", ["Hint", "Memory"])
def test_a_terms_parameters_follow_the_seed_learn_and_resume(tmp_path, loss):
    def stop(event):
        if isinstance(event, Step) and event.step == 8:
            os.kill(os.getpid(), signal.SIGTERM)

    def run(name, **options):
        ktg_fast.train(pair(("b a", {"loss": HERE + loss})), colours(), tmp_path / name, **QUICK | options)
        return load_file(tmp_path / name / "terms.safetensors") | weights_of(tmp_path / name)

    whole = run("whole")
    with pytest.raises(Interrupted):
        run("stopped", callbacks=[stop])
    assert same_weights(run("stopped"), whole)
    key = next(key for key in whole if key.startswith("b → a") and key.endswith("weight"))
    still, also_still, reseeded = (run(str(k), lr=1e-12 * k, seed=k // 3)[key] for k in (1, 2, 3))
    assert torch.allclose(still, also_still) and not torch.allclose(still, reseeded)
    assert not torch.allclose(still, whole[key], atol=1e-3)


def test_a_registered_module_learns_in_each_run_from_the_same_start(tmp_path):
    register_edge_loss("scaled", module := Scaled())
    graph = pair(("b a", {"loss": "scaled"}))
    ktg_fast.compare({"one": graph, "two": graph}, colours(), tmp_path, seeds=2, baselines=False, **QUICK)
    one, two = (load_file(tmp_path / f"runs/{name}/seed1/terms.safetensors") for name in ("one", "two"))
    assert same_weights(one, two) and one["b → a (scaled)/scale"] != 1 and module.scale == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": HERE + "gap", "options": {"powr": 1}}, 'no option "powr"; did you mean "power"'),
        ({"loss": HERE + "Hint", "options": {"size": 1}}, 'no option "size"'),
        ({"loss": HERE + "feature_gap", "temperature": 4}, "has no parameter `temperature`"),
        ({"loss": HERE + "Hint", "layers": ["0", "9"]}, 'no layer "9"'),
        ({"loss": HERE + "Hint", "source_layers": ["0"]}, "zip"),
        ({"loss": HERE + "absent"}, "cannot be imported"),
        ({"loss": "hint"}, 'no registered loss "hint"'),
    ],
)
def test_a_wrong_edge_is_refused_before_training(tmp_path, keys, message):
    with pytest.raises(InputError, match=f"edge 3 .*{message}"):
        ktg_fast.train(pair(("b a", keys)), colours(), tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_code_that_a_file_names_needs_permission_and_code_that_is_typed_does_not(tmp_path):
    graph_of({"a": "resnet8", "b": "resnet8"}, "label a", "label b", ("b a", {"loss": HERE + "gap"})).save(
        file := tmp_path / "g.yaml"
    )
    common = "--epochs 1 --data", colours_file(tmp_path), "--out"
    cli("train", file, "--allow-code", *common, tmp_path / "allowed")
    cli("compare", file, "--allow-code --seeds 2 --no-baselines", *common, tmp_path / "compared")
    assert "pass --allow-code" in cli("train", file, *common, tmp_path / "refused", code=1)
    cli(f"train mutual --models resnet8 --loss {HERE}gap", *common, tmp_path / "typed")
    assert [edge.loss for edge in ktg_fast.Graph.load(tmp_path / "typed/graph.yaml").edges][2:] == [HERE + "gap"] * 2
    assert HERE + "gap" in ktg_fast.draw(tmp_path / "typed", tmp_path / "typed.dot").read_text()


def test_a_search_ranges_over_terms_their_temperatures_and_their_options(tmp_path):
    space = {"nodes": {"a": {"model": TINY}, "b": {"model": TINY}}, "gates": ["through"], "temperatures": [1, 4]}
    space["edges"] = [
        {"from": "b", "to": "a", "loss": HERE + "gap", "options": {"power": [1, 2]}},
        {"from": "a", "to": "b", "loss": [HERE + "Hint", "prob-closer"], "layers": ["1"]},
    ]
    result = ktg_fast.search(colours(), tmp_path, space=space, reruns=0, pruner="none", **QUICK | {"epochs": 1})
    edges = {json.dumps(edge, sort_keys=True) for trial in result.trials for edge in trial["graph"]["edges"]}
    assert len(result.trials) == 4 * 3 and len(edges) == 2 + 4 + 3  # Hint takes no temperature
    assert {trial["state"] for trial in result.trials} == {"COMPLETE"}
    ktg_fast.train(tmp_path, colours(), tmp_path / "winner", allow_code=True)


@pytest.mark.slow
def test_typed_losses_reach_other_workers(tmp_path):
    flags = (
        f"--nodes 2 --target {TINY} --models {TINY} --losses {HERE}gap,{HERE}Hint --trials 60 --epochs 6 --workers 2"
    )
    cli("search", flags, "--data", colours_file(tmp_path, train=400), "--out", tmp_path / "s")
    trials = study_in(tmp_path / "s").trials
    assert len({trial.user_attrs["worker"] for trial in trials}) == 2 and "FAIL" not in {t.state.name for t in trials}


def test_a_new_file_among_the_terms_is_a_new_loss(tmp_path, monkeypatch):
    (tmp_path / "nearer.py").write_text(
        "from ..custom import register_edge_loss\n"
        "register_edge_loss('nearer', lambda s, d, labels: (s.logits - d.logits).abs().mean(1))\n"
    )
    monkeypatch.setattr(terms, "__path__", [*terms.__path__, str(tmp_path)])
    exec(importlib.util.find_spec(terms.__name__).loader.get_code(terms.__name__), vars(terms))
    del sys.modules[f"{terms.__name__}.nearer"]
    out = GraphLoss(pair(("b a", {"loss": "nearer"})))([torch.zeros(2, 3), torch.ones(2, 3)], torch.tensor([0, 1]))
    assert out.per_edge[2] == 1


@pytest.mark.parametrize(
    ("default", "keys", "expected"),
    [
        ({"temperature": 4}, {}, 4),
        ({"temperature": 4}, {"temperature": 1}, 1),
        ({"temperature": 4}, {"temperature": 2}, 2),
        ({"temperature": 4}, {"options": {"temperature": 3}}, 3),
        ({}, {}, 1),
    ],
)
def test_a_loss_keeps_its_own_temperature_unless_the_edge_states_one(default, keys, expected):
    register_edge_loss("t", functools.partial(lambda s, d, y, temperature: torch.tensor(1.0 * temperature), **default))
    out = GraphLoss(pair(("b a", {"loss": "t", **keys})))([torch.zeros(2, 3)] * 2, torch.tensor([0, 1]))
    assert out.per_edge[2] == expected


@pytest.mark.parametrize(("stated", "expected"), [({}, {None}), ({"temperatures": [1, 2]}, {1, 2})])
def test_a_search_states_a_terms_temperature_only_if_its_space_does(tmp_path, stated, expected):
    nodes = {"a": {"model": TINY}, "b": {"model": TINY}}
    space = {"nodes": nodes, "gates": ["through"], "losses": [HERE + "gap"], **stated}
    result = ktg_fast.search(colours(), tmp_path, space=space, reruns=0, **QUICK | {"epochs": 1})
    edges = [edge for trial in result.trials for edge in trial["graph"]["edges"] if edge["from"] != "label"]
    assert {edge.get("temperature") for edge in edges} == expected


def test_a_term_may_keep_what_it_is_given(tmp_path):
    kept = []

    def queue(source, destination, labels, indices):
        kept.append((source.logits, source.features, destination.logits.detach(), labels, indices))
        return destination.logits.mean()

    register_edge_loss("queue", queue)
    ktg_fast.train(pair(("b a", {"loss": "queue"})), colours(), tmp_path, **QUICK)
    assert not any(map(torch.equal, kept[-1], kept[-2]))


def test_a_module_with_other_starting_weights_is_named_as_the_difference(tmp_path):
    def run(start):
        register_edge_loss("scaled", module := Scaled())
        nn.init.constant_(module.scale, start)
        return ktg_fast.train(pair(("b a", {"loss": "scaled"})), colours(), tmp_path, **QUICK).accuracy

    assert run(1) == run(1)
    with pytest.raises(InputError, match=r"another job: [^;]*\(scaled\).starting weights was [^;]*$"):
        run(2)
