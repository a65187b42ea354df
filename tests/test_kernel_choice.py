"""`kernels: auto`: the trial that a GPU gives the fused kernels, and the choice that follows from it."""

import json
import logging
import threading
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import ktg_fast
from ktg_fast import Engine, InputError, KtgError, build_model, preset
from ktg_fast.agreement import Disagreement
from ktg_fast.engine import Batches, verification
from ktg_fast.engine.cpu import CpuExecutor
from ktg_fast.engine.fused import choice
from ktg_fast.engine.fused.choice import KernelChoice, can_fuse
from ktg_fast.engine.fused.trial import Trial
from ktg_fast.kernels.tilings import TILINGS, Tiling

from .fusing import executor_on, spec_of, true_bfloat16
from .parts import TINY, cli, colours, colours_file, graph_of, tiny
from .replaying import Replaying

SHAPE = 4, 3, 6, 6
BATCHES = Batches(SHAPE[1:], SHAPE[0], 5, torch.bfloat16)


def tried(device, monkeypatch, **more):
    if device == "cpu":
        monkeypatch.setitem(TILINGS, "64x64", Tiling(64, 64, 512, 512, 4, 1))
    trial = Trial(spec_of("resnet8", SHAPE, **more), BATCHES, executor_on(device))
    with true_bfloat16():
        trial.check(trial.slot("64x64"))


@pytest.mark.parametrize("more", [{"taps": ["layer3"]}, {"options": {"optimizer": "adam"}}, {"options": None}], ids=str)
def test_sound_kernels_pass_their_trial(kernel_device, monkeypatch, more):
    tried(kernel_device, monkeypatch, **more)


@pytest.mark.parametrize(
    ("method", "argument", "wrong", "finding"),
    [
        ("forward", 4, False, "the evaluation"),  # no ReLU on the store
        ("backward", 2, False, "the change in"),  # no mask
        ("backward", 4, None, "the change in"),  # no gradient from the residual
    ],
)
def test_wrong_kernels_fail_it(kernel_device, monkeypatch, method, argument, wrong, finding):
    from ktg_fast.kernels.convolution import Convolution

    real = getattr(Convolution, method)
    monkeypatch.setattr(
        Convolution, method, lambda it, *given: real(it, *given[:argument], wrong, *given[argument + 1 :])
    )
    with pytest.raises(Disagreement, match=finding):
        tried(kernel_device, monkeypatch)


@pytest.mark.parametrize("model", ["resnet32", "resnet110", "wrn16_1"])
@pytest.mark.parametrize("fault", [torch.zeros_like, lambda images: images.roll(1, 0)], ids=["blind", "mixed up"])
def test_an_evaluation_of_other_images_fails_it(model, fault):
    trial = Trial(spec_of(model, (16, 3, 16, 16), None), Batches((3, 16, 16), 16, 16, torch.bfloat16), CpuExecutor())
    slot = trial.slot(None)
    trial.check(slot)
    slot.evaluate = lambda images, out, real=slot.evaluate: real(fault(images), out)
    with pytest.raises(Disagreement, match="the evaluation"):
        trial.check(slot)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.layer1.register_forward_hook(lambda *_: None),
        lambda net: net.conv1.weight.register_hook(torch.zeros_like),
        lambda net: net.conv1.weight.register_post_accumulate_grad_hook(lambda _: None),
        lambda net: net.conv1.requires_grad_(False),
        lambda net: setattr(net.layer1[0].conv2, "weight", net.layer1[0].conv1.weight),
        lambda net: net.layer1.append(net.layer1[0]),
        lambda net: setattr(net, "forward", partial(type(net).forward, net)),
        lambda net: setattr(net.bn1, "train", partial(nn.Module.train, net.bn1)),
        lambda net: net.layer1.append(type("Mine", (nn.Identity,), {})()),
    ],
)
def test_a_network_that_was_changed_behind_the_traces_back_is_not_fused(change):
    change(network := build_model("resnet8", 5))
    assert not can_fuse(spec_of(network, SHAPE))


def test_only_the_built_in_networks_for_small_images_are_fused():
    assert all(can_fuse(spec_of(model, SHAPE)) for model in ("resnet8", "wrn10_1", "abn_resnet8"))
    assert not any(can_fuse(spec_of(model, SHAPE)) for model in ("abn_resnet18", tiny(5)))
    assert not can_fuse(spec_of("resnet8", SHAPE, attached=True))


@pytest.fixture
def gpu(monkeypatch, cache):
    """One on which each kind of kernels takes the time that the test sets, and those in `wrong` fail their check."""

    class Gpu:
        def __init__(self):
            self.seconds, self.wrong, self.name = {None: 3, "64x64": 2, "128x64": 1}, set(), "one GPU"
            self.tried = Counter()

        def slot(self, tiling):
            self.tried[tiling] += 1
            return tiling

        def check(self, tiling):
            if tiling in self.wrong:
                raise Disagreement("far off")

    found = Gpu()
    monkeypatch.setattr(choice, "tilings_for", lambda precision: ["64x64", "128x64"])
    monkeypatch.setattr(choice, "uses_triton", lambda device: True)
    monkeypatch.setattr(Trial, "slot", found.slot)
    monkeypatch.setattr(Trial, "check", found.check)
    monkeypatch.setattr(Trial, "seconds", lambda trial, tiling: found.seconds[tiling])
    monkeypatch.setattr(verification, "_machine", lambda device: found.name)
    monkeypatch.setattr(verification, "_crashed", lambda device: False)
    return found


def chosen(model="resnet8", batches=BATCHES, compiled=False, **options):
    return KernelChoice(Replaying(), batches, **options)(spec_of(model, SHAPE, compiled=compiled)).tiling


@pytest.mark.parametrize(
    ("seconds", "wrong", "options", "expected"),
    [
        ((3, 2, 1), (), {}, "128x64"),
        ((3, 1, 2), (), {}, "64x64"),
        ((1, 2, 3), (), {}, None),
        ((1, 0.9, 3), (), {"compiled": True}, None),
        ((3, 2, 1), ("128x64",), {}, "64x64"),
        ((3, 2, 1), ("64x64", "128x64"), {}, None),
        ((3, 2, 1), ("128x64",), {"verify": False}, "128x64"),
        ((3, 2, 1), (), {"asked": "stock"}, None),
        ((1, 3, 2), (), {"asked": "fused"}, "128x64"),
        ((3, 2, 1), (), {"deterministic": True}, None),
        ((1, 3, 2), (), {"deterministic": True, "asked": "fused"}, "64x64"),
    ],
)
def test_the_fastest_kernels_that_are_right_are_chosen(gpu, caplog, seconds, wrong, options, expected):
    gpu.seconds, gpu.wrong = dict(zip(gpu.seconds, seconds, strict=True)), set(wrong)
    with caplog.at_level(logging.INFO, "ktg_fast"):
        assert chosen(**options) == expected
    assert f"resnet8 (trained) runs on {f'fused {expected} kernels' if expected else 'stock operators'}" in caplog.text
    assert caplog.text.count("far off") == len(wrong) * options.get("verify", True)


def test_forced_kernels_that_are_wrong_stop_a_search_and_fail_no_trial(gpu, tmp_path):
    gpu.wrong = {"64x64", "128x64"}
    with pytest.raises(KtgError, match="do not work on this GPU"):
        ktg_fast.search(colours(), tmp_path, target="resnet8", nodes=1, epochs=1, device="cpu", kernels="fused")
    assert set(gpu.tried.values()) == {1} and "FAIL" not in {t["state"] for t in ktg_fast.status(tmp_path).trials}


def test_without_the_memory_for_a_trial_auto_is_stock_this_time(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trial, "check", lambda *_: bytearray(1 << 45))
        assert chosen() is None
    assert chosen() == "128x64"


def test_a_request_to_stop_is_heard_between_tilings(gpu, monkeypatch):
    stop = threading.Event()
    monkeypatch.setattr(Trial, "check", lambda *_: stop.set())
    with pytest.raises(ktg_fast.Interrupted):
        chosen(stop=stop)
    assert gpu.tried == {"64x64": 1}


def test_a_network_with_other_outputs_is_checked_again_under_the_same_choice(gpu):
    choose = KernelChoice(Replaying(), BATCHES)
    assert [choose(spec_of("resnet8", SHAPE, taps=taps)).tiling for taps in ([], ["layer2"])] == ["128x64"] * 2
    assert gpu.tried == {None: 1, "64x64": 1, "128x64": 2}


def test_a_gpu_is_asked_once_for_each_network_and_batch_shape(gpu):
    assert [chosen(), chosen(), set(gpu.tried.values())] == ["128x64", "128x64", {1}]
    chosen("resnet14")
    chosen(batches=Batches(SHAPE[1:], 8, 5, torch.bfloat16))
    gpu.name = "another"
    chosen()
    assert set(gpu.tried.values()) == {4}


def test_a_job_keeps_its_choice_while_that_is_right(gpu, tmp_path):
    assert chosen(folder=tmp_path) == "128x64"
    assert json.loads((tmp_path / "kernels.json").read_text())["kernels"] == {"resnet8 (trained)": "128x64"}
    gpu.name, gpu.seconds = "another", {None: 1, "64x64": 2, "128x64": 3}
    assert chosen(folder=tmp_path) == "128x64" and chosen() is None
    gpu.name, gpu.wrong = "a third", {"128x64"}
    assert chosen(folder=tmp_path) is None
    assert chosen(folder=tmp_path, asked="fused") == chosen(folder=tmp_path) == "64x64"


def test_of_two_workers_the_first_to_choose_decides(gpu, tmp_path, monkeypatch):
    def meanwhile(trial, tiling):
        (tmp_path / "kernels.json").write_text('{"format": 2, "kernels": {"resnet8 (trained)": "64x64"}}')
        return gpu.seconds[tiling]

    monkeypatch.setattr(Trial, "seconds", meanwhile)
    assert chosen(folder=tmp_path) == "64x64"


def test_on_a_cpu_auto_is_stock_and_fused_without_the_interpreter_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    common = "train independent --models resnet8 --epochs 1 --device cpu --data", colours_file(tmp_path), "--out"
    assert "needs Triton on a CUDA device" in cli(*common, tmp_path / "run", "--kernels fused", code=1)
    assert not (tmp_path / "run").exists()
    cli(*common, tmp_path / "run", "--kernels Stock")
    assert "kernels: auto" in (tmp_path / "run/settings.yaml").read_text()
    cli(*common, tmp_path / "run")
    with pytest.raises(InputError, match="kernels"):
        ktg_fast.train(preset("independent", [TINY]), colours(), tmp_path / "other", kernels="fast")
    with pytest.raises(InputError, match="fused"):
        Engine(graph_of("a", "label a"), [nn.Linear(3, 2)], torch.ones(4, 3), kernels="fussed")
