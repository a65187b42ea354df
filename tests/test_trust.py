"""A job takes nothing on trust: its teachers, its splits, its code and its own result."""

import itertools
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import ktg_fast
from ktg_fast import Classifier, Data, Epoch, InputError, Settings, preset, train
from ktg_fast.resolving.job import resolve_job
from ktg_fast.resolving.splits import packed, unpacked

from .parts import TINY, class_folders, cli, colour_arrays, colours, colours_file, graph_of, picture, tiny

QUICK = {"epochs": 1, "batch_size": 16, "allow_code": True, "precision": "fp32"}
NAMES = [str(k) for k in range(12)]
CENTRES = np.array(list(itertools.product((40, 125, 210), (60, 190), (60, 190))))


def twelve():
    y = np.arange(240) % 12
    x = (CENTRES[y][:, None, None] + np.random.default_rng(0).normal(0, 6, (240, 8, 8, 3))).astype(np.uint8)
    return Data.from_arrays(x[:192], y[:192], x[192:], y[192:])


def by_colour(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def nearest(path, order=NAMES, mean=0.0, std=1.0):
    """A perfect teacher for one class order and one normalisation."""
    centres = torch.tensor((CENTRES[list(map(int, order))] / 255 - mean) / std).float()
    save_file({"2.weight": 2 * centres, "2.bias": -centres.square().sum(1)}, path)
    return path


def taught(out, *edges, options=(), **teacher):
    graph = graph_of({"s": "m", "t": {"model": "m", **teacher}}, "label s", *(edges or ["t s"]))
    return train(graph, twelve(), out, models={"m": by_colour}, **QUICK | dict(options))


@pytest.mark.parametrize(
    "made",
    [
        {"mean": np.array([0.485, 0.456, 0.406]), "std": np.array([0.229, 0.224, 0.225])},
        {"mean": 0.5, "std": 0.5},
        {"std": 1 / 255},
        {"order": sorted(NAMES)},
        {"order": NAMES[::-1]},
        {"order": NAMES[5:] + NAMES[:5]},
        {"order": sorted(NAMES), "mean": 0.5, "std": 0.5},
    ],
    ids=lambda made: "-".join(made),
)
def test_a_teacher_that_wants_other_input_or_another_order_is_stopped_with_the_line_that_mends_it(
    tmp_path, made, caplog
):
    weights = nearest(tmp_path / "t.safetensors", **made)
    with pytest.raises(InputError, match=r'node "t": this teacher .*; give it `') as refusal:
        taught(tmp_path / "run", weights=weights)
    assert not (tmp_path / "run").exists()
    lines = dict(line.split(": ", 1) for line in str(refusal.value).split("`")[1::2])
    with caplog.at_level(logging.INFO, "ktg_fast"):
        result = taught(tmp_path / "run", weights=weights, **{key: json.loads(text) for key, text in lines.items()})
    assert result.nodes["t"]["accuracy"] == 1 and 'teacher "t" (m): 100.00% on 192 training images' in caplog.text
    for node, accuracy in (("t", 1), ("ensemble", result.ensemble["accuracy"])):
        classifier = Classifier.load(tmp_path / "run", node, models={"m": by_colour})
        assert classifier.evaluate(twelve())["accuracy"] == accuracy
    stored = tmp_path / "run/weights/t.safetensors"  # it has both in its metadata
    assert taught(tmp_path / "again", weights=stored).nodes["t"]["accuracy"] == 1


def test_a_teacher_that_only_guesses_must_be_meant(tmp_path):
    save_file({key: value * 0 for key, value in by_colour(12).state_dict().items()}, weights := tmp_path / "t.st")
    with pytest.raises(InputError, match=r"only guesses.*trusted: true"):
        taught(tmp_path / "refused", weights=weights)
    (module := by_colour(12)).load_state_dict(load_file(weights))
    with pytest.raises(InputError, match="only guesses"):
        train(graph_of("s t", "label s", "t s"), twelve(), tmp_path / "no", models={"s": tiny, "t": module}, **QUICK)
    with pytest.raises(InputError, match="only guesses"):
        space = {"nodes": {"s": {"model": "m"}, "t": {"model": "m", "weights": weights}}}
        ktg_fast.search(twelve(), tmp_path / "search", space=space, models={"m": by_colour}, **QUICK)
    taught(tmp_path / "meant", weights=weights, trusted=True)
    taught(tmp_path / "unchecked", weights=weights, options={"verify": False})
    ktg_fast.register_edge_loss("features", lambda source, destination, labels: destination.logits.mean())
    taught(tmp_path / "logits-unused", ("t s", {"loss": "features"}), weights=weights)


@pytest.mark.parametrize("job", ["train", "search"])
def test_a_teacher_whose_logits_a_custom_loss_reads_is_measured_too(tmp_path, job):
    weights, loss = nearest(tmp_path / "t.safetensors", order=NAMES[::-1]), "tests.custom_terms:gap"
    with pytest.raises(InputError, match="give it `classes"):
        if job == "train":
            taught(tmp_path / "run", ("t s", {"loss": loss}), weights=weights)
        else:
            space = {"nodes": {"s": {"model": "m"}, "t": {"model": "m", "weights": weights}}, "losses": [loss]}
            ktg_fast.search(twelve(), tmp_path / "search", space=space, models={"m": by_colour}, **QUICK)


def test_a_peers_starting_weights_are_trained_before_they_teach_a_baseline(tmp_path):
    save_file({key: value * 0 for key, value in by_colour(12).state_dict().items()}, weights := tmp_path / "t.st")
    graph = graph_of({"s": "m", "t": {"model": "m", "weights": weights}}, "label s", "label t", "t s")
    ktg_fast.compare(graph, twelve(), tmp_path / "c", seeds=2, models={"m": by_colour}, **QUICK | {"epochs": 40})
    assert ktg_fast.TrainResult.read(tmp_path / "c/runs/distillation/seed0").nodes["t"]["accuracy"] > 0.5


def test_under_auto_supplied_weights_and_custom_models_still_get_raw_pixels(tmp_path):
    assert taught(tmp_path / "run", weights=nearest(tmp_path / "t.safetensors")).nodes["t"]["accuracy"] == 1
    train(preset("mutual", ["resnet8", TINY]), colours(), tmp_path / "two", **QUICK)
    metadata = Classifier.load(tmp_path / "two", "ensemble", allow_code=True).metadata
    assert metadata["net2"]["mean"] == [0] and min(metadata["net1"]["mean"]) > 0.2


@pytest.mark.parametrize(("classes", "message"), [([*NAMES[1:], "o"], 'no class "o"'), (NAMES[1:], "each of the")])
def test_a_class_order_names_every_class(tmp_path, classes, message):
    with pytest.raises(InputError, match=message):
        taught(tmp_path, weights=nearest(tmp_path / "t.safetensors"), classes=classes)


def test_a_job_starts_by_showing_its_classes_counts_and_recipe(tmp_path):
    class_folders(tmp_path / "photos/train", 5)
    for name in ("test/red/a.png", "test/green/b.png", "pred/c.png"):
        picture(tmp_path / "photos" / name, "green" if "green" in name else "red")
    output = cli(f"train independent --models {TINY} --epochs 2 --data", tmp_path / "photos", "--out", tmp_path / "r")
    assert "10 training and 2 test images of 2 classes (green: 5, red: 5)" in output and "not used: 1 images" in output
    assert "recipe auto: 2 epochs, batch 4, sgd at lr" in output


def with_copies(count):
    arrays = colour_arrays(test=40)
    arrays["x_test"][:count], arrays["y_test"][:count] = arrays["x_train"][:count], arrays["y_train"][:count]
    return Data.from_arrays(**arrays)


@pytest.mark.parametrize("copies", [0, 3, 30])
def test_test_images_that_are_training_images_are_counted_and_left_out(tmp_path, caplog, copies):
    result = train(preset("independent", [TINY]), with_copies(copies), tmp_path, **QUICK)
    assert result.images == 40 - copies and (f"{copies} of the 40 test images" in caplog.text) == bool(copies)
    found = Classifier.load(tmp_path, allow_code=True).evaluate(with_copies(copies))
    assert (found["images"], found["accuracy"]) == (result.images, result.accuracy)


@pytest.mark.parametrize("copies", [38, 40])
def test_a_test_split_that_is_the_training_split_is_refused(tmp_path, copies):
    with pytest.raises(InputError, match=f"{copies} of the 40 test images are also training images"):
        train(preset("independent", [TINY]), with_copies(copies), tmp_path, **QUICK)


@pytest.fixture
def teacher(tmp_path):
    train(preset("independent", [TINY]), colours(), tmp_path / "teacher", **QUICK | {"epochs": 6})
    moved = shutil.move(tmp_path / "teacher/weights/net.safetensors", tmp_path / "elsewhere.safetensors")
    return {"s": {"model": TINY}, "t": {"model": TINY, "weights": moved}}


def test_what_a_teacher_was_trained_on_is_not_held_out(tmp_path, teacher):
    graph, old, new = graph_of(teacher, "label s", "t s"), colour_arrays(), colour_arrays(seed=1)
    for key in ("x", "y"):
        new[f"{key}_test"][:12] = old[f"{key}_train"][:12]
    assert train(graph, Data.from_arrays(**new), tmp_path / "some", **QUICK).images == 20
    swapped = Data.from_arrays(old["x_test"], old["y_test"], old["x_train"], old["y_train"])
    with pytest.raises(InputError, match=r"96 of the 96 test images .*elsewhere\.safetensors was trained on"):
        train(graph, swapped, tmp_path / "all", **QUICK)


def test_a_search_ranks_with_a_twin_of_a_teacher_that_knows_its_validation_images(tmp_path, teacher):
    seen, space = [], {"nodes": teacher, "gates": ["through"]}
    result = ktg_fast.search(colours(), tmp_path / "s", space=space, callbacks=[seen.append], **QUICK)
    assert [event.run for event in seen if isinstance(event, Epoch)] == [f"teacher {TINY}", "trial 0"]
    used, given = load_file(tmp_path / "s/trials/0/weights/t.safetensors"), load_file(teacher["t"]["weights"])
    assert not torch.equal(used["0.weight"], given["0.weight"])
    assert result.graph.nodes["t"].weights == teacher["t"]["weights"]


def test_a_trusted_teachers_overlap_is_still_shown(tmp_path, teacher, caplog):
    teacher["t"]["trusted"], old = True, colour_arrays()
    swapped = Data.from_arrays(old["x_test"], old["y_test"], old["x_train"], old["y_train"])
    assert train(graph_of(teacher, "label s", "t s"), swapped, tmp_path / "all", **QUICK).images == 96
    assert "was trained on 96 of the test images" in caplog.text


def test_an_objective_scores_with_a_twin_too_and_takes_no_stages(teacher, cache):
    seen = []
    objective = ktg_fast.Objective(colours(), target=TINY, models=[TINY], callbacks=[seen.append], **QUICK)
    objective.score(graph_of(teacher, "label s", "t s"))
    assert [event.run for event in seen if isinstance(event, Epoch)] == [f"teacher {TINY}", "graph"]
    with pytest.raises(InputError, match="no stages"):
        objective.score(preset("born-again", [TINY]))


def test_after_a_picture_is_added_distill_and_evaluate_measure_on_unseen_ones(tmp_path):
    class_folders(photos := tmp_path / "photos", 20)
    first = train(preset("independent", [TINY]), photos, tmp_path / "run", **QUICK | {"epochs": 8})
    picture(photos / "red/0-new.png", held_out=True)
    picture(photos / "green/0-newer.png", "green")
    assert ktg_fast.distill(tmp_path / "run", out=tmp_path / "d", allow_code=True).images == first.images + 1 == 9
    assert Classifier.load(tmp_path / "run", allow_code=True).evaluate()["images"] == 9


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2**48 - 1)))
def test_keys_survive_their_packing(keys):
    assert unpacked(packed(np.array(keys, np.uint64))).tolist() == keys


class Edited(nn.Module):
    def __init__(self, num_classes, edit=None):
        super().__init__()
        self.edit, self.first, self.rest = edit, nn.Conv2d(3, 3, 1), tiny(num_classes)
        self.first.requires_grad_(edit != "frozen")
        self.offset = torch.full((3, 1, 1), 0.5 if edit == "constant" else 0.0)

    def forward(self, x):
        x = self.first(x) + self.offset
        x = self.rest(x.detach() if self.edit == "detached" else x)
        return x if self.training else x * (2 if self.edit == "evaluation" else 1)


@pytest.mark.parametrize("edit", ["frozen", "constant", "detached", "evaluation"])
def test_an_edited_model_gets_neither_the_old_result_nor_the_old_teacher(tmp_path, cache, edit):
    def teachers(folder, edit):
        seen, models = [], {"m": lambda num_classes: Edited(num_classes, edit)}
        train(
            preset("distillation", [TINY, "m"]),
            colours(),
            tmp_path / folder,
            models=models,
            callbacks=[seen.append],
            **QUICK,
        )
        return sum(isinstance(event, Epoch) and event.run == "teacher m" for event in seen)

    assert [teachers("a", None), teachers("a", None), teachers("b", None), teachers("c", edit)] == [1, 0, 0, 1]
    with pytest.raises(InputError, match="holds another job"):
        teachers("a", edit)


def scaled_by(factor):
    return lambda source, destination, labels: (factor * (source.logits - destination.logits)).square().mean(1)


def combined_by(pick):
    return lambda source, destination, labels: pick(source.logits.exp(), destination.logits.detach().exp()).mean(1)


def late_one(source, destination, labels):
    return destination.logits.mean() * (1 if len(labels) > 100 else 0)


def late_two(source, destination, labels):
    return destination.logits.mean() * (2 if len(labels) > 100 else 0)


@pytest.mark.parametrize(
    ("register", "before", "after"),
    [
        (ktg_fast.register_edge_loss, scaled_by(1), scaled_by(2)),
        (ktg_fast.register_edge_loss, scaled_by(torch.ones(4)), scaled_by(torch.arange(4.0))),
        (ktg_fast.register_edge_loss, combined_by(lambda a, b: a - b), combined_by(lambda a, b: b - a)),
        (ktg_fast.register_edge_loss, late_one, late_two),
        (ktg_fast.register_penalty, lambda node, y: node.logits.abs().mean(), lambda node, y: node.logits.mean()),
        (ktg_fast.register_gate, lambda progress: progress**2, lambda progress: progress**3),
    ],
)
@pytest.mark.parametrize("job", ["train", "search"])
def test_an_edited_loss_penalty_or_gate_does_not_get_the_old_result(tmp_path, register, before, after, job):
    ktg_fast.register_edge_loss("mine", scaled_by(1))
    ktg_fast.register_penalty("mine", lambda node, labels: node.logits.square().mean())
    ktg_fast.register_gate("mine", lambda progress: progress)
    nodes, edge = {"a": {"model": TINY, "penalty": "mine"}, "b": {"model": TINY}}, {"loss": "mine", "gate": "mine"}

    def run(function):
        register("mine", function)
        if job == "train":
            return train(graph_of(nodes, "label a", "label b", ("b a", edge)), colours(), tmp_path, **QUICK).accuracy
        space = {"nodes": nodes, "edges": [{"from": "b", "to": "a", **edge}]}
        return ktg_fast.search(colours(), tmp_path, space=space, trials=1, **QUICK).best

    assert run(before) == run(before)
    with pytest.raises(InputError, match=r"holds another job: .*code"):
        run(after)


def test_a_run_that_only_guesses_or_misses_a_class_says_so(tmp_path):
    common = f"train independent --models {TINY} --data", colours_file(tmp_path), "--out"
    output = cli(*common, tmp_path / "bad", "--epochs 1 --lr 1e-9")
    warnings = json.loads((tmp_path / "bad/result.json").read_text())["warnings"]
    assert "no better than guessing" in warnings[0] and "never predicts the class" in warnings[1]
    assert all(f"warning: {line}" in output for line in warnings)
    assert "no better than guessing" in ktg_fast.report(tmp_path / "bad").read_text()
    assert "warning" not in cli(*common, tmp_path / "good", "--epochs 10")
    assert ktg_fast.TrainResult.read(tmp_path / "good").warnings == []
    flags = f"search --target {TINY} --models {TINY} --nodes 1 --epochs 1 --lr 1e-9 --data"
    assert "no better than guessing" in cli(flags, tmp_path / "colours.npz", "--out", tmp_path / "search")


def test_a_moved_project_finds_its_data_or_asks_for_it(tmp_path):
    (tmp_path / "old").mkdir()
    flags = f"search --target {TINY} --models {TINY} --nodes 1 --epochs 4 --data"
    cli(flags, colours_file(tmp_path / "old"), "--out", tmp_path / "old/runs/s")
    cli("compare", tmp_path / "old/runs/s", "--seeds 2 --no-baselines --out", tmp_path / "old/runs/c")
    runs = (tmp_path / "old").rename(tmp_path / "new") / "runs"
    assert "over 3 seeds" in cli("compare", runs / "s", "--seeds 3 --no-baselines --out", runs / "c")
    cli("train", runs / "s", "--out", runs / "t")
    assert "on 32 images" in cli("evaluate", runs / "s")
    (tmp_path / "new/colours.npz").rename(tmp_path / "colours.npz")
    assert "give it as --data" in cli("evaluate", runs / "t", code=1)


def test_auto_leaves_given_values_other_optimizers_and_pretrained_models_their_own_rates(tmp_path):
    def used(**options):
        return Settings.from_dict({"epochs": 15, **options}).with_recipe(500, small=True)

    assert (used().batch_size, used().lr, used().pretrained_lr, used().schedule) == (16, 0.05, 0.005, "cosine")
    assert (used(lr=0.3).lr, used(lr=0.3).pretrained_lr, used(optimizer="adamw").lr) == (0.3, None, None)
    assert used(milestones=[9]).schedule == "step" and used(batch_size=8).lr < 0.05 and used(warmup=0).warmup == 0
    used().save(tmp_path / "settings.yaml")
    shorter = ktg_fast.resolving.settings.settings_from(tmp_path / "settings.yaml", {"epochs": 5})
    assert shorter.warmup == pytest.approx(1.5) and used(gamma=0.5).schedule == "step"
    adam = ktg_fast.resolving.settings.settings_from(tmp_path / "settings.yaml", {"optimizer": "adam"})
    assert (adam.base_lr, adam.pretrained_lr) == (0.001, None)


def test_under_auto_a_nodes_milestones_count():
    nodes = {"a": {"model": TINY, "training": {"milestones": [3]}}, "b": {"model": TINY}}
    graph = graph_of(nodes, "label a", "label b")
    job = resolve_job(colours(), Settings(epochs=5, warmup=0), graph.nodes.items(), allow_code=True)
    own, usual = job.plan(graph).optimization
    assert [own.lr_at(k, 1, 5) / own.lr for k in range(5)] == pytest.approx([1, 1, 0.1, 0.1, 0.1])
    assert usual.schedule == "cosine"


def test_evaluation_in_chunks_gives_the_same_figures(tmp_path, monkeypatch):
    def result(name):
        found = train(preset("distillation", [TINY]), twelve(), tmp_path / name, **QUICK | {"epochs": 2})
        return found.nodes, found.ensemble, found.disagreement

    monkeypatch.setattr("ktg_fast.resolving.job.evaluation_pixels", lambda device: 7 * 64)
    whole = result("whole")
    monkeypatch.setattr("ktg_fast.training.evaluation._MOST_LOGITS", 2 * 2 * 7 * 12)
    assert result("chunks") == whole


@pytest.mark.parametrize("size", [1 << 45, 1 << 60])
def test_running_out_of_host_memory_says_what_to_lower(tmp_path, size):
    class Greedy(nn.Linear):
        def forward(self, x):
            if len(x) > 2:
                torch.empty(size, dtype=torch.uint8) if size > 1 << 50 else bytearray(size)
            return super().forward(x.mean((2, 3)))

    with pytest.raises(InputError, match="lower --batch-size"):
        train(graph_of("a", "label a"), colours(), tmp_path, models={"a": Greedy(3, 4)}, **QUICK)


def test_an_optimizer_that_cannot_take_the_models_weights_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match=r'node "net": optimizer muon: .*2D'):
        train(preset("independent", ["resnet8"]), colours(), tmp_path / "run", optimizer="muon", **QUICK)
    assert not (tmp_path / "run").exists()
