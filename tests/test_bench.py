"""The baselines compute what the engine does. Nothing here looks at how long anything takes."""

import json
import os

import pytest
import torch
from hypothesis import given, settings

from ktg_fast import Settings, preset
from ktg_fast.bench import contests
from ktg_fast.bench.timing import in_own_process, summary
from ktg_fast.training.setup import Setup

from .generated import graphs
from .parts import TINY, cli


@settings(max_examples=25)
@given(graph=graphs())
def test_the_three_losses_agree(graph):
    with contests.loss_contenders(graph, (4, 9), 6, torch.device("cpu"), 1, compiled=False) as contenders:
        assert list(contenders) == ["ours", "eager", "tuned"]


def test_a_baseline_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setattr(contests, "TunedLoss", lambda *_: lambda logits, *_: logits.square().mean())
    with (
        pytest.raises(contests.Disagreement, match="the loss of tuned"),
        contests.loss_contenders(preset("mutual"), (4, 9), 1, torch.device("cpu"), 1, False),
    ):
        pass


def test_bench_times_a_users_graph_and_names_the_ranges_in_its_trace(tmp_path, device):
    output = cli(
        f"bench attention-transfer --models {TINY} --steps 2 --rounds 2 --batch-size 8 --profile",
        f"--device {device} --out",
        tmp_path / "times.json",
    )
    record = json.loads((tmp_path / "times.json").read_text())
    assert all({"ours", "eager", "tuned"} <= set(timings) for timings in record["timings"].values())
    assert record["machine"]["torch"] == torch.__version__ and "1.00x" in output
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"batch", "forward student", "forward teacher", "loss", "backward student", "evaluate student"} <= names


def test_a_compiled_baseline_is_checked_and_runs_in_a_process_of_its_own(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # compiling takes minutes
    graph = preset("mutual", models=["resnet8"])
    chosen = Settings.from_dict({"epochs": 1, "batch_size": 8, "device": "cpu"})

    def prepare():
        return Setup(contests.random_images(16, 4, side=8, classes=4), chosen, graph.nodes.items())

    with contests.epoch_contenders(prepare, graph, compiled=True) as contenders:
        assert len(contenders["tuned, compiled"]()) == len(contenders["tuned"]()) == 2


def test_a_contender_can_live_in_its_own_process():
    with in_own_process(lambda: os.getpid) as contender:
        assert contender() == contender() != os.getpid()
    assert summary([1, 2, 3, 4, 100]) == {"median": 3, "spread": 2, "rounds": 5}


def test_doctor_passes_here_and_fails_on_a_wrong_loss(device, monkeypatch):
    output = cli("doctor --device", device)
    assert output.count(": ok") == (4 if device == "cuda" else 2) and torch.__version__ in output
    monkeypatch.setattr(
        "ktg_fast.bench.eager._attention", lambda graph, edge, source, destination: destination.sum((1, 2))
    )
    assert cli("doctor --device", device, code=1).count("FAILED") == 2
