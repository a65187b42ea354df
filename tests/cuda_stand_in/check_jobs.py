"""Whole jobs on the CUDA path. tests/test_cuda_path.py runs this file on the stand-in."""

import gc
import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ktg_fast
from benchmarks.traffic import network_counts
from ktg_fast import Ended, Engine, InputError, Interrupted, KtgError, Step, build_model, preset
from ktg_fast.bench.contests import random_images
from ktg_fast.engine import cuda
from ktg_fast.engine.fused.trial import Trial
from ktg_fast.kernels.launching import compiling_on, launch
from ktg_fast.kernels.update import update_kernel

from ..fusing import slot_of
from ..parts import DROPPING, TINY, cli, colours, colours_file, graph_of, tiny
from . import count, fail_captured_allocation, set_memory

SMALL = {"verify": False, "kernels": "stock", "batch_size": 8, "allow_code": True}
SPACE = {"target": TINY, "models": [TINY, DROPPING], "workers": 1}
ATTENDING = graph_of(
    {"a": "resnet8", "b": {"model": "abn_resnet8", "training": {"optimizer": "adamw"}}, "t": "wrn10_1"},
    "label a",
    "label b",
    ("t a", {"gate": "correct", "attention": "closer"}),
    ("a b", {"prob": "apart", "attention": "apart"}),
    "label ensemble",
)


def counted(graph, out, names=("kernels", "launches", "replays", "syncs"), **options):
    """In one step, at the papers' batch and image size."""
    marks = []

    def mark(event):
        if isinstance(event, Step) and event.run == "train" and event.step in (3, 7):
            marks.append(np.array(list(map(count, names))))

    data = random_images(600, 100)
    ktg_fast.train(graph, data, out, callbacks=[mark], **SMALL | {"batch_size": 64, "epochs": 1} | options)
    return dict(zip(names, (marks[1] - marks[0]) / 4, strict=True))


def test_a_step_is_a_few_launches_and_no_sync(tmp_path):
    found = counted(preset("mutual", ["resnet8"] * 3), tmp_path)
    assert found["replays"] == 6 and found["launches"] <= 21 and found["syncs"] == 0


@pytest.mark.slow
def test_a_compiled_resnet32_is_at_most_365_kernels(tmp_path):
    found = counted(preset("independent"), tmp_path, compile=True)
    assert found["kernels"] - (found["launches"] - found["replays"]) <= 365


@pytest.mark.slow
def test_a_fused_resnet32_launches_moves_and_holds_less():
    stock, fused = network_counts("resnet32", None), network_counts("resnet32", "64x64")
    assert fused["step"] <= 100 and fused["evaluation"] <= 40 and fused["syncs"] == 0
    assert fused["moved"] <= stock["moved"] / 2 and fused["held"] <= stock["held"]


@pytest.mark.slow
def test_compiling_ahead_launches_no_fused_kernel_and_outlives_an_error():
    slot = slot_of("resnet8", "64x64", (8, 3, 8, 8), torch.bfloat16, "cuda", captures=False)

    def launches():
        before = count("launches")
        slot.forward(slot.inputs, 0)
        slot.backward(0.1)
        return count("launches") - before

    with compiling_on(2):
        launch(update_kernel, 1, slot.inputs, None, None, 512)
        launches()
        dry = launches()
    assert launches() - dry == 2 * (7 + 2 + 1) + 1  # convolutions, shortcuts and the output, both ways; the update


@pytest.mark.slow
def test_a_job_chooses_fused_kernels_compiles_no_block_and_resumes_with_them(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Trial, "seconds", lambda trial, slot, real=Trial.seconds: real(trial, slot) + 9 * stock(slot))
    monkeypatch.setattr(cuda.CudaExecutor, "compile", None)
    monkeypatch.setattr("ktg_fast.engine.fused.choice.tilings_for", lambda precision: ["64x64"])
    graph = graph_of({"a": "resnet8", "t": "resnet8"}, "label a", ("t a", {"attention": "closer"}))
    options, marks = SMALL | {"kernels": "auto", "compile": True, "epochs": 2, "device": "cuda:1"}, {}

    def stock(slot):
        return slot.spec.tiling is None

    def terminate(event):
        if isinstance(event, Step) and event.run == "train":
            marks[event.step] = np.array([count("kernels"), count("syncs")])
            if event.step == 15:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        ktg_fast.train(graph, colours(), tmp_path / "run", callbacks=[terminate], **options)
    assert set(json.loads((tmp_path / "run/kernels.json").read_text())["kernels"].values()) == {"64x64"}
    shutil.rmtree(cache / "verified")
    monkeypatch.setattr(Trial, "seconds", lambda trial, slot: 1 - stock(slot) / 2)
    ktg_fast.train(graph, colours(), tmp_path / "run", callbacks=[terminate], **options)
    kernels, syncs = marks[4] - marks[3]
    assert kernels < 100 and syncs == 0 and (marks[19] - marks[18]).tolist() == [kernels, 0]


def test_a_short_job_compiles_nothing_and_a_long_one_can_be_stopped_while_it_compiles(tmp_path, monkeypatch):
    compiled, real = [], cuda.CudaExecutor.compile

    def compile_and_terminate(self, blocks):
        compiled.append(len(blocks))
        real(self, blocks)
        os.kill(os.getpid(), signal.SIGTERM)

    def stop(event):
        raise ZeroDivisionError

    monkeypatch.setattr(cuda.CudaExecutor, "compile", compile_and_terminate)
    graph, data, captures = preset("independent", ["resnet56"]), colours(side=12), count("captures")
    with pytest.raises(Interrupted):
        ktg_fast.train(graph, data, tmp_path / "long", epochs=20_000, **SMALL)
    assert compiled == [27] and count("captures") == captures
    for name, options in {"short": {"epochs": 20}, "long": {"epochs": 20_000, "compile": False}}.items():
        with pytest.raises(ZeroDivisionError):
            ktg_fast.train(graph, data, tmp_path / name, callbacks=[stop], **SMALL | options)
    assert compiled == [27]


@pytest.mark.parametrize(
    "options", [{"device": "cuda:1"}, {"precision": "fp32", "deterministic": True}, {"optimizer": "rmsprop"}], ids=str
)
def test_train_stops_resumes_and_is_used(tmp_path, options):
    steps, tf32 = [], set()

    def terminate(event):
        if isinstance(event, Step) and event.run == "train":
            steps.append(event.step)
            tf32.add(torch.backends.cudnn.allow_tf32)
            if event.step == 15:
                os.kill(os.getpid(), signal.SIGTERM)

    options = SMALL | {"epochs": 2, "callbacks": [terminate]} | options
    with pytest.raises(Interrupted):
        ktg_fast.train(ATTENDING, colours(), tmp_path, **options)
    ktg_fast.train(ATTENDING, colours(), tmp_path, **options)
    assert steps == list(range(1, 25)) and tf32 == {"precision" not in options} and torch.backends.cudnn.allow_tf32
    classifier = ktg_fast.Classifier.load(tmp_path, "ensemble", device=options.get("device", "cuda"))
    assert classifier.evaluate(colours())["images"] == 32 and torch.cuda.current_device() == 0


def test_data_that_does_not_fit_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("ktg_fast.data.feed.free_memory", lambda device: 0)
    assert counted(preset("mutual", [DROPPING]), tmp_path)["syncs"] == 0


def test_by_default_a_job_stops_before_training_on_a_device_that_computes_nothing(tmp_path):
    with pytest.raises(KtgError, match="does not train as plain PyTorch does"):
        ktg_fast.train(preset("mutual", ["resnet8"]), colours(), tmp_path, epochs=1)
    assert not list(tmp_path.iterdir())
    with pytest.raises(KtgError, match="does not train as plain PyTorch does"):
        Engine(graph_of("a", "label a"), [nn.Linear(3, 2)], torch.ones(4, 3))


@pytest.mark.parametrize("broken", [None, "triton.runtime.jit.JITFunction.run", "torch.cuda.CUDAGraph.capture_begin"])
def test_a_job_checks_its_path_once_and_falls_back(tmp_path, cache, monkeypatch, caplog, broken):
    monkeypatch.setattr("ktg_fast.agreement.relative_error", lambda found, expected: 0.0)
    monkeypatch.setattr("ktg_fast.hardware.TRITON_FAILED", failed := set())
    monkeypatch.setattr("ktg_fast.engine.verification.TRITON_FAILED", failed)
    if broken:
        monkeypatch.setattr(broken, lambda *_, **__: 1 / 0)
    found = counted(ATTENDING, tmp_path / "first", verify=True)
    assert found["replays"] == (0 if "capture" in str(broken) else 5) and found["syncs"] == 0
    assert caplog.text.count("going on, more slowly") == bool(broken)
    captures = count("captures")
    counted(preset("independent", [TINY]), tmp_path / "second", verify=True)
    assert count("captures") - captures == (0 if "capture" in str(broken) else 3)


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.offset, self.conv = habit, 0, torch.zeros(3, 1, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.habit(self, self.conv(x))


def counts(block, x):
    block.calls += 1
    return x


@pytest.mark.parametrize(
    ("habit", "captured"),
    [
        (lambda block, x: x + torch.randn(x.shape).to(x.device), False),
        (lambda block, x: x * torch.rand(()), False),
        (lambda block, x: x + torch.arange(x.shape[-1]).to(x), False),
        (counts, False),
        (lambda block, x: x + block.offset.to(x.device), True),
        (lambda block, x: x + block.offset, True),
        (lambda block, x: x + torch.randn_like(x), True),
    ],
)
def test_a_model_with_habits_trains_and_is_replayed_only_if_that_is_right(tmp_path, caplog, habit, captured):
    def build(num_classes):
        return nn.Sequential(Habit(habit), Habit(habit), tiny(num_classes))

    found = counted(graph_of({"a": "m"}, "label a"), tmp_path, models={"m": build}, compile=not captured)
    assert found["replays"] == 2 * captured and ("cannot be captured" in caplog.text) != captured


def test_a_packed_search_prunes_captures_nothing_per_trial_and_shares_no_stream(tmp_path):
    streams, shared, packed, running = cuda._streams(torch.device("cuda", 0)), [], [], set()

    def watch(event):
        if isinstance(event, Step):
            running.add(event.run)
            packed.append(len(running))
            shared.append(max(stream.holders for stream in streams) > 1)
        elif isinstance(event, Ended):
            running.discard(event.run)

    captures, scores = count("captures"), np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        accuracy = "ktg_fast.training.evaluation.Evaluation.accuracy"
        patch.setattr(accuracy, lambda self: {name: scores.random() for name in self.predictions})
        options = SMALL | SPACE | {"compile": False}
        result = ktg_fast.search(colours(), tmp_path, trials=80, epochs=4, callbacks=[watch], **options)
    states = Counter(trial["state"] for trial in result.trials)
    assert states["PRUNED"] > 20 and states["COMPLETE"] > 3 and max(packed) == 8 and not any(shared)
    assert count("captures") - captures < 3 * 60 and not any(stream.holders for stream in streams)


def test_streams_are_shared_only_while_none_is_idle():
    graph, streams = graph_of("a b c", "label a", "label b", "label c"), cuda._streams(torch.device("cuda", 0))
    engines = [Engine(graph, [nn.Linear(3, 2) for _ in "abc"], torch.ones(4, 3), verify=False) for _ in range(9)]
    assert Counter(stream.holders for stream in streams) == {1: 28, 2: 4}
    engines.pop(3).close()
    engines[-1]._lane.renew_streams()
    assert {stream.holders for stream in streams} == {1}
    del engines
    gc.collect()
    assert not any(stream.holders for stream in streams)


@pytest.mark.parametrize("allocation", [1, 2, 3, 5, 8])
def test_a_search_outlives_running_out_of_memory_in_a_capture(tmp_path, caplog, allocation):
    fail_captured_allocation(allocation)
    result = ktg_fast.search(colours(), tmp_path, trials=6, epochs=2, reruns=0, **SMALL | SPACE)
    assert "out of device memory" in caplog.text
    assert len(result.trials) == 6 and "FAIL" not in {trial["state"] for trial in result.trials}


def test_a_capture_that_fails_as_it_ends_leaves_the_caller_its_stream(monkeypatch):
    real, before = torch.cuda.CUDAGraph.capture_end, torch.cuda.current_stream()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: (real(graph), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        cuda.capture([lambda: torch.ones(1, device="cuda")], torch.cuda.Stream())
    assert torch.cuda.current_stream() == before


@pytest.fixture
def memory():
    """Leaves the device this many MiB."""

    def leave(megabytes):
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        set_memory(total - free + (megabytes << 20))

    yield leave
    set_memory(80 << 30)


def test_a_full_device_runs_fewer_trials_or_says_what_to_lower(tmp_path, caplog, memory):
    memory(1500)
    result = ktg_fast.search(colours(), tmp_path / "s", trials=20, epochs=1, parallel=16, **SMALL | SPACE)
    assert "out of device memory" in caplog.text and {trial["state"] for trial in result.trials} == {"COMPLETE"}
    memory(1000)
    with pytest.raises(InputError, match="lower --batch-size"):
        counted(preset("mutual", ["wrn16_8"]), tmp_path / "t", batch_size=512)


def test_the_engine_steps_and_predicts_on_the_second_device():
    graph = graph_of("a b", "label a", "label b", ("a b", {"attention": "closer"}))
    modules, x = [build_model("resnet8", 5), tiny(5, dropout=0.5)], torch.rand(4, 3, 8, 8)
    with Engine(graph, modules, x, device="cuda:1", verify=False, kernels="stock") as engine:
        replays = count("replays")
        for _ in range(7):
            engine.step(x, torch.arange(4))
        assert count("replays") - replays == 28 and engine.predict(x[:3]).shape == (2, 3, 5)
        assert engine.losses().device == modules[0].fc.weight.device == torch.device("cuda:1")


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text("{verify: false, compile: false, kernels: stock}")
    common = "--settings s.yaml --batch-size 8 --epochs 2"
    cli("search --target resnet8 --models resnet8 --trials 12 --out s", common, "--data", colours_file(tmp_path))
    assert json.loads(Path("s/result.json").read_text())["best"]  # by a worker on each of the two devices
    cli("train s/best.yaml --out t --data colours.npz", common)
    assert "distillation" in cli("compare s --seeds 2 --out c", common)
    assert "tuned" in cli("bench attention-transfer --models resnet8 --steps 2 --rounds 1 --profile", common)
    assert "forward student" in Path("trace.json").read_text()


@pytest.mark.parametrize("loss", ["gap", "feature_gap", "Hint"])
def test_a_custom_loss_leaves_the_networks_replayed(tmp_path, loss):
    edge = {"loss": f"tests.custom_terms:{loss}"} | ({"layers": ["layer2"]} if loss == "Hint" else {})
    found = counted(graph_of({"a": "resnet8", "b": "resnet8"}, "label a", "label b", ("b a", edge)), tmp_path)
    assert found["replays"] == 4 and found["launches"] - found["replays"] < 60 and found["syncs"] == 0
