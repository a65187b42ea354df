"""The baselines compute what the engine does. Nothing here looks at how long anything takes."""

import json
import os

import pytest
import torch
from hypothesis import given, settings

from ktg_fast import Settings, Strategy, preset
from ktg_fast.agreement import Disagreement
from ktg_fast.bench import contests, search_contest
from ktg_fast.bench.stock import StockNode
from ktg_fast.bench.timing import in_own_process, summary
from ktg_fast.resolving.job import resolve_job
from ktg_fast.searching.request import SearchRequest

from .generated import graphs
from .parts import TINY, cli


@settings(max_examples=25)
@given(graph=graphs())
def test_the_three_losses_agree(graph):
    with contests.loss_contenders(graph, (4, 9), 6, torch.device("cpu"), 1, compiles=False) as contenders:
        assert list(contenders) == ["ours", "eager", "tuned"]


def test_a_baseline_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setattr(contests, "TunedLoss", lambda *_: lambda logits, *_: logits.square().mean())
    with (
        pytest.raises(Disagreement, match="the loss of tuned"),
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


def case_for(graph, **options):
    chosen = Settings.from_dict({"epochs": 1, "batch_size": 8, "device": "cpu", "precision": "fp32", **options})
    job = resolve_job(contests.random_images(16, 5, side=8, classes=4), chosen, graph.nodes.items(), allow_code=True)
    return contests.EpochCase.of(job, graph)


def test_the_compiled_baseline_runs_compiled_code_and_is_checked(monkeypatch):
    compile_, factor, runs = torch.compile, [1], []

    def backend(traced, inputs):
        def run(*arguments):
            runs.append(traced)
            return [output * factor[0] for output in traced(*arguments)]

        return run

    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: compile_(function, backend=backend))
    graph = preset("distillation", models=[TINY])
    with contests.epoch_contenders(case_for(graph), compiles=True) as contenders:
        runs.clear()
        assert len(contenders["tuned"]()) == 2 and not runs
        assert len(contenders["tuned, compiled"]()) == 2 and len(set(runs)) == 4  # the loss; student twice; teacher
    factor[0] = 2
    with pytest.raises(Disagreement, match="tuned, compiled"), contests.epoch_contenders(case_for(graph), True):
        pass


def test_the_tuned_baseline_folds_its_teachers_and_a_reused_network_starts_afresh():
    graph, kept = preset("distillation", models=[TINY]), {}
    work = case_for(graph).work
    first = contests.baseline("tuned", work, kept)
    totals = contests.two_totals(first)
    second = contests.baseline("tuned", work, kept)
    assert second.nodes == first.nodes and contests.two_totals(second) == totals and totals[0] != totals[1]
    norms = [sum(isinstance(m, torch.nn.BatchNorm2d) for m in node.network.modules()) for node in first.nodes]
    assert norms == [1, 0]


@pytest.mark.parametrize("kind", ["eager", "tuned"])
def test_in_a_search_a_baseline_evaluates_what_the_engine_does(kind, monkeypatch):
    graph, evaluated = preset("mutual", models=[TINY]), []
    plan = SearchRequest(
        contests.random_images(20, 2, side=8, classes=4),
        Settings(epochs=4, batch_size=8),
        Strategy(),
        target=TINY,
        models=[TINY],
        allow_code=True,
    )
    monkeypatch.setattr(search_contest, "_OF_THIS_PROCESS", {"request": plan, "job": None, "kept": {}})
    real = StockNode.evaluate
    monkeypatch.setattr(StockNode, "evaluate", lambda node, x: evaluated.append(id(node)) or real(node, x))
    search_contest._run_trial(kind, (graph.to_dict(), 4))
    assert [node == evaluated[0] for node in evaluated] == [True, True, True, False]  # at epochs 1, 2, 4 and 4


def test_a_contender_can_live_in_its_own_process():
    with in_own_process(lambda: os.getpid) as contender:
        assert contender() == contender() != os.getpid()
    assert summary([1, 2, 3, 4, 100]) == {"median": 3, "spread": 2, "rounds": 5}
