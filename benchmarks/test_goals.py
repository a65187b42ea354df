"""The engine against both baselines."""

import os

import pytest

from ktg_fast.bench.contests import epoch_contenders, loss_contenders

from .cases import EPOCHS, OTHER_GRAPHS, QUICK, dense, prepared, search_contest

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
    with epoch_contenders(
        prepared(case, device), device.type == "cuda" or bool(os.environ.get("COMPILED"))
    ) as contenders:
        contest(contenders, rounds=3)


@pytest.mark.parametrize("against", ["tuned", "compiled", "eager"])
def test_search(keep, device, against):
    """Each is a run of its own, to fit the time that a part of `gpu-check` has."""
    on_cuda = device.type == "cuda"
    if against == "compiled" and not (on_cuda or os.environ.get("COMPILED")):
        pytest.skip("on a CPU this needs COMPILED=1")
    images, trials, epochs = (10_700, 64, 8) if on_cuda else (284, 8, 4)
    race = search_contest(images, trials=trials, epochs=epochs, compile=against == "compiled")
    every = 8 if against == "eager" and on_cuda and not QUICK else 1  # all of them would take a quarter of an hour
    contenders = {"ours": race.ours()}
    for kind in {"eager": ["eager", "eager, fp16"][: 1 + on_cuda], "compiled": ["tuned, compiled"]}.get(
        against, ["tuned"]
    ):
        contenders[kind] = race.baseline(kind, every=every)
    if against != "eager":
        contenders[f"{kind}, several processes"] = race.baseline(kind, side_by_side=True)
    timings = {"cold": {}, "warm": {}}
    for name, times in contenders.items():
        for state, seconds in times:
            trial_epochs = sum(epochs for _, epochs in race.sample(1 if name == "ours" else every))
            timings[state][name] = {"seconds": seconds, "trial_epochs": trial_epochs}
            keep(images=images, trials=trials, **timings)
