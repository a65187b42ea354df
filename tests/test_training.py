"""Training as users call it: schedules, teachers, stages, folders and failures."""

import json
import logging
import math

import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file, save_file

import ktg_fast
from ktg_fast import Classifier, DivergedError, Epoch, InputError, Optimization, Settings, Step, distill, preset, train
from ktg_fast.graph import PRESETS
from ktg_fast.jobs import exclusive
from ktg_fast.training.gains import Estimate

from .generated import graphs
from .parts import DROPPING, TINY, cli, colours, colours_file, graph_of, same_weights, tiny, weights_of

QUICK = {"epochs": 4, "batch_size": 16, "allow_code": True, "schedule": "cosine"}
MUTUAL = preset("mutual", [TINY])


def epochs_of(graph, folder, data=None, **options):
    seen = []
    train(graph, data or colours(), folder, callbacks=[seen.append], **QUICK | options)
    return [event for event in seen if isinstance(event, Epoch)]


def test_a_run_learns_and_writes_what_it_did(tmp_path, capfd, device):
    result = train(MUTUAL, colours(), tmp_path, device=device, **QUICK)
    stored = json.loads((tmp_path / "result.json").read_text())
    assert stored["accuracy"] == stored["nodes"]["net1"]["accuracy"] == result.accuracy > 0.9
    assert (stored["format"], stored["target"], stored["split"], stored["measured_at"]) == (
        2,
        "net1",
        "test",
        "last epoch",
    )
    assert [json.loads(line)["epoch"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3, 4]
    assert capfd.readouterr() == ("", "") and not list(tmp_path.glob("*checkpoint*"))
    assert not torch.equal(*(weights_of(tmp_path)[f"{name}/0.weight"] for name in MUTUAL.names))


def test_the_stored_graph_and_settings_repeat_the_run_and_flags_override_a_file(tmp_path):
    data = colours_file(tmp_path)
    train(MUTUAL, data, tmp_path / "a", seed=3, recipe="eccv", device="cpu", **QUICK)
    again = (
        "train",
        tmp_path / "a/graph.yaml",
        "--allow-code --device cpu --settings",
        tmp_path / "a/settings.yaml",
        "--data",
        data,
    )
    cli(*again, "--out", tmp_path / "b")
    cli(*again, "--out", tmp_path / "c", "--lr 5e-2")
    assert same_weights(weights_of(tmp_path / "a"), weights_of(tmp_path / "b"))
    used = Settings.load(tmp_path / "c/settings.yaml")
    assert (used.lr, used.seed, used.weight_decay, used.padding, used.nesterov) == (0.05, 3, 1e-4, "zeros", False)


@pytest.mark.parametrize(
    ("options", "milestones"),
    [
        ({}, (60, 120, 180)),
        ({"epochs": 15}, (5, 9, 14)),
        ({"recipe": "eccv", "epochs": 10}, (5, 8)),
        ({"epochs": 20, "milestones": "13,18"}, (13, 18)),
        ({"epochs": 1, "recipe": "accv"}, (2, 3, 4)),
        ({"epochs": 9, "milestones": [1, 5]}, (2, 5)),
    ],
)
def test_milestones_scale_and_round_up(options, milestones):
    assert Settings.from_dict(options).with_recipe(96, small=True).milestones == milestones


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"milestones": [2, 4]}, [1, 0.1, 0.1, 0.01]),
        ({"schedule": "cosine"}, [1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]),
        ({"schedule": "polynomial", "power": 2}, [1, 9 / 16, 1 / 4, 1 / 16]),
        ({"schedule": "inverse", "gamma": 0.2}, [1, 1 / 2, 1 / 3, 1 / 4]),
        ({"schedule": "constant", "warmup": 2}, [1 / 20, 11 / 20, 1, 1]),
    ],
)
def test_the_rate_at_the_start_of_each_epoch(options, rates):
    chosen = Optimization.from_dict({"lr": 1, **options})
    assert [chosen.lr_at(step, 10, 4) for step in (0, 10, 20, 30)] == pytest.approx(rates)


def test_a_node_has_its_own_options_and_progress_counts_from_one(tmp_path):
    nodes = {"a": TINY, "b": {"model": TINY, "training": {"optimizer": "AdamW", "schedule": "constant"}}}
    history = epochs_of(
        graph_of(nodes, ("label a", {"gate": "linear"}), "label b"),
        tmp_path,
        schedule="step",
        warmup=0,
        lr=0.2,
        milestones=[3],
    )
    assert [epoch.lr for epoch in history] == [{"a": rate, "b": 1e-3} for rate in (0.2, 0.2, 0.2 * 0.1, 0.2 * 0.1)]
    assert history[0].gates == pytest.approx([3.5 / 24, 1])


@pytest.mark.parametrize("batch_stats", [False, True])
def test_a_frozen_node_never_changes_and_always_sees_this_batch(tmp_path, batch_stats):
    seen = {"a": [], "t": []}

    def watched(name):
        def build(num_classes):
            module = tiny(num_classes, dropout=0.5)
            module.register_forward_hook(
                lambda m, x, y: seen[name].append((x[0].clone(), m[1].training, m[5].training, m))
            )
            return module

        return build

    state = tiny(4).state_dict()
    save_file(state, tmp_path / "t.safetensors")
    graph = graph_of(
        {"a": {}, "t": {"weights": tmp_path / "t.safetensors", "batch_stats": batch_stats, "trusted": True}},
        "label a",
        "t a",
    )
    train(graph, colours(), tmp_path / "run", models={name: watched(name) for name in seen}, device="cpu", **QUICK)
    student, teacher = ([call for call in calls if len(call[0]) == 16] for calls in seen.values())
    assert len(teacher) == 24 and all(torch.equal(s[0], t[0]) for s, t in zip(student, teacher, strict=True))
    assert not any(dropping for _, _, dropping, _ in teacher)
    assert same_weights(load_file(tmp_path / "run/weights/t.safetensors"), state)
    if batch_stats:
        assert all(normalising for _, normalising, _, _ in teacher) and same_weights(teacher[-1][3].state_dict(), state)


def test_a_teacher_is_trained_once_for_all_that_makes_it(tmp_path, cache):
    def teachers(number, graph=None, **options):
        history = epochs_of(graph or preset("distillation", [TINY]), tmp_path / str(number), **{"epochs": 1} | options)
        return sum(epoch.run.startswith("teacher") and epoch.epoch == 1 for epoch in history)

    assert teachers(0) == 1
    assert teachers(1, preset("attention-transfer", [DROPPING, TINY])) == 0
    assert teachers(2, preset("distillation", [TINY], nodes=3)) == 1  # the second has a seed of its own
    assert not torch.equal(*(weights_of(tmp_path / "2")[f"teacher{k}/0.weight"] for k in (1, 2)))
    changes = [
        {"seed": 1},
        {"lr": 0.05},
        {"epochs": 2},
        {"data": colours(seed=1)},
        {"models": {TINY: lambda num_classes: tiny(num_classes, stride=2)}},
    ]
    assert [teachers(3 + k, **change) for k, change in enumerate(changes)] == [1] * 5
    for path in cache.glob("teachers/*/teacher.safetensors"):
        path.write_bytes(path.read_bytes()[:50])
    assert teachers(9) == 1


def test_own_modules_teach_as_they_are_and_get_their_weights(tmp_path):
    student, teacher = tiny(4), tiny(4)
    before = {key: value.clone() for key, value in teacher.state_dict().items()}
    history = epochs_of(
        graph_of({"s": {}, "t": {"trusted": True}}, "label s", "t s"), tmp_path, models={"s": student, "t": teacher}
    )
    assert {epoch.run for epoch in history} == {"train"}
    assert same_weights(student.state_dict(), load_file(tmp_path / "weights/s.safetensors"))
    assert same_weights(before, load_file(tmp_path / "weights/t.safetensors"))


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_trains_from_the_command_line(tmp_path, name):
    output = cli(
        "train",
        name,
        "--data",
        colours_file(tmp_path),
        "--out",
        tmp_path / "run",
        f"--models {TINY} --nodes 3 --epochs 4 --batch-size 16 --schedule cosine",
    )
    result = ktg_fast.TrainResult.read(tmp_path / "run")
    assert result.accuracy > 0.7 and f"{100 * result.accuracy:.2f}%" in output
    graph = preset(name, [TINY], 3)
    for node_name, node in graph.nodes.items():
        if node.stage:
            stage, source = graph.origin(node)
            origin = load_file(tmp_path / f"run/stages/{stage}/weights/{source}.safetensors")
            assert same_weights(load_file(tmp_path / f"run/weights/{node_name}.safetensors"), origin)


def test_an_ensemble_distils_into_one_network(tmp_path):
    ensemble = train(preset("independent", [TINY], 2), colours_file(tmp_path), tmp_path / "two", **QUICK)
    assert (
        ensemble.accuracy == Classifier.load(tmp_path / "two", precision="auto", allow_code=True).evaluate()["accuracy"]
    )
    result = distill(tmp_path / "two", "resnet8", out=tmp_path / "one", allow_code=True)
    assert result.ensemble["accuracy"] == ensemble.accuracy and result.accuracy > 0.9
    assert [(node["model"], node["frozen"]) for node in result.nodes.values()] == [
        ("resnet8", False),
        (TINY, True),
        (TINY, True),
    ]


def test_a_graph_moves_to_other_data_and_models(tmp_path):
    graph_of({"b": "resnet110", "a": "resnet32"}, "label a", "label b", "b a", target="a").save(tmp_path / "found.yaml")
    cli("train", tmp_path / "found.yaml", "--out", tmp_path / "run", f"--models resnet8,{TINY} --epochs 1")
    assert [node["model"] for node in ktg_fast.TrainResult.read(tmp_path / "run").nodes.values()] == [TINY, "resnet8"]


def test_divergence_names_the_node_and_the_epoch(tmp_path):
    wild = {"model": TINY, "training": {"lr": 1e9, "weight_decay": 1000}}
    with pytest.raises(DivergedError, match='node "wild" diverged in epoch 1'):
        train(
            graph_of({"calm": TINY, "wild": wild}, "label calm", "wild calm", "label wild", "calm wild"),
            colours(),
            tmp_path,
            **QUICK,
        )
    assert not (tmp_path / "result.json").exists()


def test_a_folder_holds_one_job(tmp_path):
    first = train(MUTUAL, colours(), tmp_path / "run", **QUICK)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert epochs_of(MUTUAL, tmp_path / "run", device="cpu") == []
    assert train(MUTUAL, colours(), tmp_path / "run", **QUICK) == first
    other = ktg_fast.Graph.from_dict(json.loads(json.dumps(MUTUAL.to_dict()).replace('"weight": 1.0', '"weight": 2')))
    for graph, data, options, message in [
        (MUTUAL, colours(), {"epochs": 5}, "settings.epochs was 4, and is now 5"),
        (MUTUAL, colours(seed=1), {}, r"the data differs \(train\)"),
        (other, colours(), {}, "graph.edges.3.weight was 1.0, and is now 2.0"),
        (MUTUAL, colours(), {"models": {TINY: lambda num_classes: tiny(num_classes, dropout=0.1)}}, "net1.code was"),
    ]:
        with pytest.raises(InputError, match=message):
            train(graph, data, tmp_path / "run", **QUICK | options)
    with exclusive(tmp_path / "run"), pytest.raises(InputError, match="another process is training here"):
        train(MUTUAL, colours(), tmp_path / "run", **QUICK)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    (tmp_path / "graph.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"holds graph.yaml, which this job would write over"):
        train(MUTUAL, colours(), tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("graph", "flags", "message"),
    [
        (graph_of({"a": TINY, "b": TINY}, "a b", "b a"), "", 'g.yaml: no label or teacher reaches the target "a"'),
        (graph_of({"a": "resnet23"}, "label a"), "", 'node "a": no model "resnet23"; did you mean "resnet'),
        (graph_of({"a": "wrn27_2"}, "label a"), "", "the depth is 6n + 4"),
        (graph_of("a", "label a"), "", 'node "a": has no model'),
        (graph_of({"a": {"model": "resnet8", "layer": "layer4"}}, "label a"), "", 'no layer "layer4"; did you mean'),
        (
            graph_of({"a": "tests.parts:linear", "b": TINY}, "label a", ("b a", {"attention": "closer"})),
            "",
            "no feature map",
        ),
        (graph_of({"a": TINY, "t": {"stage": "first"}}, "t a"), "", 'no earlier stage "first"'),
        (graph_of({"a": "vgg11"}, "label a"), "", "fails on inputs of shape [1, 8, 8]"),
        (MUTUAL, "--batch-size 2000", "fewer than a batch of 2000"),
        (MUTUAL, "--device cuda:99", 'no device "cuda:99"'),
        (MUTUAL, "--optimizer adamx", 'no optimizer "adamx"; did you mean'),
        (MUTUAL, "--lr nan", "lr: should be a finite number"),
        (MUTUAL, "--epochs 0", "epochs: should be greater"),
        (MUTUAL, "--data cifar1000", 'did you mean "cifar100"'),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_job_is_checked_before_anything_is_written(tmp_path, graph, flags, message):
    graph.save(tmp_path / "g.yaml")
    output = cli("train", tmp_path / "g.yaml", "--allow-code --out", tmp_path / "run", flags, code=1)
    assert message in output and len(output.splitlines()) == 1 and not (tmp_path / "run").exists()


def test_a_model_with_another_class_count_is_refused(tmp_path):
    with pytest.raises(InputError, match="gives 9 classes, and the data has 4"):
        train(graph_of("a", "label a"), colours(), tmp_path, models={"a": tiny(9)}, **QUICK)


@settings(max_examples=25)
@given(graph=graphs(most_nodes=3, windows=((), (3,), (9,))))
def test_any_graph_trains_with_finite_losses_unless_it_cannot_learn_or_its_window_is_too_large(tmp_path_factory, graph):
    document = graph.to_dict() | {"nodes": {name: {"model": TINY} for name in graph.names}}
    folder, data = tmp_path_factory.mktemp("any") / "run", colours(train=32, test=8)
    too_large = graph.attending and graph.attention.windows == (9,)
    if too_large or not graph.is_informed():
        with pytest.raises(InputError, match=r"window 9 is larger|no label or teacher reaches"):
            epochs_of(document, folder, data, epochs=1)
        assert not folder.exists()
    else:
        last = epochs_of(document, folder, data, epochs=1)[-1]
        assert all(map(math.isfinite, last.losses)) and 0 <= last.accuracy <= 1 and last.run == "train"


def test_metrics_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(f"train independent --models {TINY} --epochs 2 --tensorboard --out", tmp_path)
    scalars = EventAccumulator(str(tmp_path / "tensorboard/train")).Reload().Scalars("accuracy/net")
    assert [scalar.step for scalar in scalars] == [1, 2]
    assert scalars[-1].value == pytest.approx(ktg_fast.TrainResult.read(tmp_path).accuracy)


def test_an_interval_is_students():
    estimate = Estimate.of([0.01, 0.02, 0.03])
    assert (estimate.mean, estimate.interval) == pytest.approx((0.02, 4.302653 * 0.01 / 3**0.5))
    assert estimate.within_noise and not Estimate.of([0.019, 0.02, 0.021]).within_noise


def test_a_comparison_pairs_seeds_with_the_known_methods(tmp_path, caplog):
    data, options = colours_file(tmp_path, classes=12), "--epochs 2 --batch-size 16 --allow-code --device cpu --out"
    preset("mutual", [TINY, DROPPING]).save(tmp_path / "found.yaml")
    output = cli("compare", tmp_path / "found.yaml", "--seeds 2 --data", data, options, tmp_path / "c")
    assert "Last-epoch test accuracy over 2 seeds" in output and "within noise" in output
    seen = []
    with caplog.at_level(logging.WARNING):
        result = ktg_fast.compare(
            tmp_path / "found.yaml",
            data,
            tmp_path / "c",
            seeds=3,
            epochs=2,
            batch_size=16,
            allow_code=True,
            device="cpu",
            callbacks=[seen.append],
        )
    assert {event.run.rpartition(" ")[2] for event in seen if isinstance(event, Step)} == {
        "2",
        DROPPING,
    }  # only the new seed
    assert result.seeds == [0, 1, 2] and list(result.accuracy) == ["found", "alone", "distillation", "mutual"]
    assert result.gains["found"]["mutual"].values == [0, 0, 0]  # the same graph under the same seeds
    found, alone = (result.accuracy[name].values for name in ("found", "alone"))
    assert len(set(found)) > 1 and result.gains["found"]["alone"].values == [
        a - b for a, b in zip(found, alone, strict=True)
    ]
    teacher = ktg_fast.TrainResult.read(tmp_path / "c/runs/distillation/seed0").nodes["net2"]
    assert (teacher["model"], teacher["frozen"]) == (DROPPING, True)
    assert json.loads((tmp_path / "c/result.json").read_text())["gains"]["found"]["mutual"]["within_noise"] is True


def test_a_diverged_run_does_not_block_a_comparison(tmp_path):
    wild = graph_of({"a": {"model": TINY, "training": {"lr": 1e9, "weight_decay": 1000}}}, "label a")
    graphs = {"calm": preset("independent", [TINY]), "wild": wild}
    result = ktg_fast.compare(graphs, colours(), tmp_path, seeds=2, baselines=False, **QUICK)
    assert result.diverged == ["wild, seed 0", "wild, seed 1"] and result.accuracy["wild"].values == [0.25, 0.25]
    assert "Diverged, and counted as guessing at random: wild, seed 0" in cli("status", tmp_path)


def test_a_job_inherits_what_was_asked_for_and_derives_the_rest_anew(tmp_path):
    def used(name, *flags):
        cli("train", tmp_path / "first", "--allow-code --out", tmp_path / name, *flags)
        return Settings.load(tmp_path / name / "settings.yaml"), json.loads((tmp_path / name / "job.json").read_text())

    train(
        preset("independent", [TINY]),
        colours_file(tmp_path),
        tmp_path / "first",
        epochs=4,
        milestones=[2, 4],
        batch_size=16,
        allow_code=True,
    )
    same, job = used("same", "--epochs 2 --recipe eccv")
    assert job["data"] == str(tmp_path / "colours.npz")
    assert (same.milestones, same.batch_size, same.weight_decay, same.nesterov, same.flip) == (
        (2, 3),
        16,
        1e-4,
        False,
        True,
    )
    (tmp_path / "larger").mkdir()
    assert used("larger-run", "--data", colours_file(tmp_path / "larger", side=12))[1]["shape"] == [3, 12, 12]
    assert used("digits", "--data digits --epochs 1")[0].flip is False
