"""The engine against both baselines."""

import os
import time

import pytest

from ktg_fast.bench.contests import epoch_contenders, loss_contenders, random_images
from ktg_fast.bench.search_contest import SearchContest
from ktg_fast.bench.timing import summary

from .cases import EPOCHS, OTHER_GRAPHS, dense, preparing

LOSSES = {
    "3-nodes": dense(["m"] * 3),
    "7-nodes": dense(["m"] * 7),
    "5-nodes-windows": dense(["m"] * 5, windows=[3, 7, 11]),
}


@pytest.mark.parametrize("case", LOSSES)
def test_loss(contest, device, case):
    repeats = 3 if "windows" in case else 50
    with loss_contenders(LOSSES[case], (64, 100), 14, device, repeats) as contenders:
        contest(contenders, rounds=15, repeats=repeats)


@pytest.mark.parametrize("case", EPOCHS | OTHER_GRAPHS)
def test_epoch(contest, device, case):
    """Set COMPILED=1 to add torch.compile's models on a CPU, where building them takes minutes."""
    graph, prepare = preparing(case, device)
    with epoch_contenders(prepare, graph, compiled=bool(os.environ.get("COMPILED"))) as contenders:
        contest(contenders, rounds=3)


def test_search(benchmark, keep, device):
    images, trials, epochs = (3600, 24, 4) if device.type == "cuda" else (284, 12, 4)
    race = SearchContest(random_images(images, 2), trials=trials, epochs=epochs, lr=0.01)
    start = time.perf_counter()
    benchmark.pedantic(race.ours)
    timings = {"ours": summary([time.perf_counter() - start])}
    for name, baseline in race.baselines().items():
        timings[name] = summary([baseline()])
        keep(timings=timings, trial_epochs=sum(epochs for _, epochs in race.trials), images=images)
