"""Defaults learn: the auto recipe's rules, each optimizer's rate, and schedules in short runs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ktg_fast import Settings, preset, train
from ktg_fast.engine.optimizer import OPTIMIZERS
from ktg_fast.resolving.recipes import AUTO_EPOCHS, RECIPES, auto_recipe, scaled

from .parts import colours

IMAGES, EPOCHS = st.integers(2, 10**8), st.integers(1, 100_000)


def test_auto_is_the_standard_recipe_at_the_papers_scale():
    chosen = auto_recipe(50_000, AUTO_EPOCHS)
    assert [chosen[key] for key in ("epochs", "batch_size", "lr", "weight_decay", "warmup")] == [
        200,
        64,
        0.1,
        5e-4,
        2.6,
    ]


@pytest.mark.parametrize(
    ("images", "epochs", "asked", "picked"),
    [
        (100, 1, None, (4, 0.0063, 0.3)),
        (500, 15, None, (16, 0.05, 4.5)),
        (500, 15, 128, (128, 0.054, 4.5)),
        (50_000, 1, None, (32, 0.071, 0.3)),
        (50_000, 200, 16, (16, 0.05, 0.64)),
        (50_000, 200, 1024, (1024, 0.2, 42)),
    ],
)
def test_the_batch_rate_and_warmup_that_auto_picks(images, epochs, asked, picked):
    chosen = auto_recipe(images, epochs, asked)
    assert (chosen["batch_size"], chosen["lr"], chosen["warmup"]) == picked


@pytest.mark.parametrize(("depth", "lr"), [(1, 0.1), (2, 0.1), (4, 0.05), (5, 0.013)])
def test_shallow_networks_get_a_higher_rate_in_a_short_run(depth, lr, tmp_path):
    def model(num_classes):
        return nn.Sequential(nn.Flatten(), *(nn.LazyLinear(num_classes) for _ in range(depth)))

    train(preset("independent", ["m"]), colours(train=100), tmp_path, models={"m": model}, epochs=4)
    assert Settings.load(tmp_path / "settings.yaml").lr == lr


@given(st.integers(2, 100) | IMAGES, EPOCHS, st.none() | st.integers(2, 65_536))
def test_auto_gives_valid_settings_that_fit_the_run(images, epochs, asked):
    chosen = Settings.from_dict(auto_recipe(images, epochs, asked))
    assert chosen.batch_size <= images and 0 < chosen.warmup < epochs / 3 and chosen.lr <= 0.2
    if asked and asked <= images:
        assert chosen.batch_size == asked
    if not asked and images >= 20_000:
        assert chosen.batch_size >= 32


def test_auto_teaches_mutual_networks_in_one_epoch(tmp_path):
    settings = auto_recipe(1437, 1)
    assert train(preset("mutual", ["resnet20"]), "digits", tmp_path, settings).accuracy > 0.8


def perceptron(num_classes):
    """Only matrices, which every optimizer takes."""
    layers = nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64, affine=False), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(64, num_classes, bias=False))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_learns_at_its_default_rate(optimizer, tmp_path):
    options = {"optimizer": optimizer, "recipe": "accv", "epochs": 3, "schedule": "constant", "augment": "none"}
    result = train(preset("independent", ["net"]), "digits", tmp_path, options, models={"net": perceptron})
    assert result.accuracy > 0.88


def test_a_warmup_does_not_shrink_rprops_first_step():
    assert Settings(optimizer="rprop", warmup=5).lr_at(0, 100, 10) == 0.01


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ("accv", [0.1]),
        ("accv", [0.1, 0.01]),
        ("accv", [0.1, 0.01, 0.001]),
        ("accv", [0.1, 0.01, 0.001, 0.0001]),
        ("eccv", [0.1]),
        ("eccv", [0.1, 0.01]),
    ],
)
def test_a_short_run_starts_at_the_full_rate(recipe, rates):
    epochs = len(rates)
    settings = Settings(recipe=recipe, epochs=epochs).with_recipe(96, small=True)
    assert [settings.lr_at(step, 1, epochs) for step in range(epochs)] == pytest.approx(rates)


@pytest.mark.parametrize("recipe", ["accv", "eccv"])
def test_from_four_epochs_on_the_papers_milestones_are_only_rounded_up(recipe):
    milestones, epochs = RECIPES[recipe]["milestones"], RECIPES[recipe]["epochs"]
    for to in range(4, 601):
        assert all(
            0 <= new - old * to / epochs < 1
            for old, new in zip(milestones, scaled(milestones, epochs, to), strict=True)
        )


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(1, 300), st.integers(1, 300))
def test_each_rate_gets_an_epoch(milestones, epochs, to):
    moved = scaled(milestones, epochs, to)
    assert min(moved) >= 2
    assert [[a < b for a in moved] for b in moved] == [[a < b for a in milestones] for b in milestones]
    assert scaled(moved, to, to) == moved
