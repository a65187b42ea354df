"""The check that a job runs on a new GPU: it passes a sound engine, and catches each way in which one can be wrong."""

import logging
from dataclasses import replace

import pytest
import torch

from ktg_fast import KtgError
from ktg_fast.agreement import Disagreement
from ktg_fast.engine import Lane, Slot, verification
from ktg_fast.engine.checks import check_dropout, check_kernels, check_steps
from ktg_fast.engine.optimizer import NodeOptimizer
from ktg_fast.hardware import TRITON_FAILED, exact_fp32, memory_errors_alike, uses_triton
from ktg_fast.loss import closed_forms

from .parts import cli
from .replaying import Replaying

PRECISIONS = [torch.float32, torch.bfloat16]


def replayed(check, *arguments):
    with Replaying() as executor:
        check(executor, *arguments)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sound_replay_passes(precision):
    state = torch.get_rng_state()
    replayed(check_steps, precision)
    replayed(check_dropout)
    assert torch.equal(state, torch.get_rng_state())


def no_update(patch):
    patch.setattr(NodeOptimizer, "step", lambda self: None)


def baked_in_lr(patch):
    patch.setattr(NodeOptimizer, "set_lr", lambda self, rate: self.inner.param_groups[0].update(lr=rate))


def first_lr_only(patch):
    real = NodeOptimizer.set_lr
    patch.setattr(NodeOptimizer, "set_lr", lambda self, rate: real(self, self._last_lr or rate))


def wrong_gradient(patch):
    real = closed_forms.divergence
    patch.setattr(
        closed_forms, "divergence", lambda log_p, p, weights, out, scale: real(log_p, p, weights, out, -scale)
    )


def no_momentum(patch):
    real = NodeOptimizer.step
    patch.setattr(NodeOptimizer, "step", lambda self: (self.load(None), real(self)))


def still_statistics(patch):
    real = Slot.__init__

    def build(self, spec, *rest):
        network = spec.model.build()
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 0.0
        real(self, replace(spec, model=replace(spec.model, build=lambda: network)), *rest)

    patch.setattr(Slot, "__init__", build)


def stale_batch(patch):
    real, first = Lane.step, {}
    patch.setattr(Lane, "step", lambda self, fill, *rest: real(self, first.setdefault(self, fill), *rest))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "fault", [no_update, baked_in_lr, first_lr_only, wrong_gradient, no_momentum, still_statistics, stale_batch]
)
def test_a_wrong_step_is_caught(fault, precision, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(Disagreement, match="the change in"):
        replayed(check_steps, precision)


@pytest.mark.parametrize(
    ("seed", "finding"),
    [(lambda seed: 0, "two nodes'"), (lambda seed: seed % 2, "two steps'"), (lambda _: None, "one seed's")],
)
def test_a_frozen_or_unseeded_dropout_mask_is_caught(seed, finding, monkeypatch):
    real = Slot.forward
    monkeypatch.setattr(Slot, "forward", lambda self, inputs, given: real(self, inputs, seed(given)))
    with pytest.raises(Disagreement, match=finding):
        replayed(check_dropout)


def test_the_kernels_pass_their_check(kernel_device, monkeypatch):
    for module in ("loss.module", "loss.maps", "data.augment"):
        monkeypatch.setattr(f"ktg_fast.{module}.uses_triton", lambda device: True)
    check_kernels(torch.empty(0, device=kernel_device).device)
    monkeypatch.setattr("ktg_fast.kernels.cut_batch.BORDERS", ("reflection", "border", "zeros"))
    with pytest.raises(Disagreement, match="the batch"):
        check_kernels(torch.empty(0, device=kernel_device).device)


def test_doctor_passes_here_and_fails_on_a_fault(device, monkeypatch):
    output = cli("doctor --device", device)
    assert output.count(": ok") == (4 if device == "cuda" else 2) and torch.__version__ in output
    no_update(monkeypatch)
    assert cli("doctor --device", device, code=1).count("FAILED: the change in") == (3 if device == "cuda" else 1)


CUDA = torch.device("cuda", 0)


@pytest.fixture
def machine(cache, monkeypatch):
    """A GPU on which the checks fail that `broken` picks."""

    class Machine:
        def __init__(self):
            self.broken, self.ran, self.name, self.crashes = lambda name: False, [], "one GPU", False

        def check(self, name):
            self.ran.append(name)
            if self.broken(name):
                raise RuntimeError("no\nand more")

    found = Machine()
    monkeypatch.setattr("ktg_fast.hardware.HAS_TRITON", True)
    monkeypatch.setattr(verification, "_executor", lambda device, path: path)
    monkeypatch.setattr(verification, "check_kernels", lambda device: found.check("kernels"))
    monkeypatch.setattr(verification, "_check_path", lambda make, precision: found.check(make().split()[0]))
    monkeypatch.setattr(verification, "_machine", lambda device: found.name)
    monkeypatch.setattr(verification, "_crashed", lambda device: found.crashes)
    yield found
    TRITON_FAILED.clear()


@pytest.mark.parametrize(
    ("broken", "path", "triton"),
    [
        (lambda name: False, "compiled steps", True),
        (lambda name: name == "compiled", "captured steps", True),
        (lambda name: name in ("compiled", "captured"), "uncaptured steps", True),
        (lambda name: name == "kernels", "captured steps", False),
        (lambda name: name != "kernels" and uses_triton(CUDA), "uncaptured steps", False),
    ],
)
def test_a_job_goes_on_with_the_fastest_path_that_is_right(machine, broken, path, triton, caplog):
    machine.broken = broken
    with caplog.at_level(logging.WARNING, "ktg_fast"):
        assert verification.verified_executor(CUDA, torch.bfloat16, compiles=True) == path
    assert uses_triton(CUDA) == triton and len(caplog.messages) == (path != "compiled steps")
    assert all("failed (no)" in line and f"with {path}" in line and "\n" not in line for line in caplog.messages)


def test_if_no_path_is_right_the_job_stops(machine):
    machine.broken = lambda name: True
    with pytest.raises(KtgError, match="does not train as plain PyTorch does"):
        verification.verified_executor(CUDA, torch.bfloat16, compiles=False)


def test_a_path_that_crashes_the_gpu_is_left_out_of_the_next_start(machine):
    machine.broken, machine.crashes = lambda name: name == "kernels", True
    with pytest.raises(KtgError, match=r"kernels crashed cuda:0 \(no\); run the job again"):
        verification.verified_executor(CUDA, torch.bfloat16, compiles=False)
    assert verification.verified_executor(CUDA, torch.bfloat16, compiles=False) == "captured steps"
    assert machine.ran == ["kernels", "captured"] and not uses_triton(CUDA)


@pytest.mark.parametrize("state", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_modes_do_not_fail_a_check(state):
    cpu = torch.device("cpu")
    with state():
        assert [verification.fault_of(cpu, torch.float32, name) for name in ("the loss", "steps")] == [None, None]


def test_fp32_turns_the_global_tf32_switch_off_too(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with exact_fp32(torch.float32):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize(("shortages", "raised"), [(0, RuntimeError), (1, torch.OutOfMemoryError)])
def test_no_room_for_a_cudnn_workspace_is_running_out_of_memory(monkeypatch, shortages, raised):
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"num_ooms": shortages})
    with pytest.raises(RuntimeError) as error, memory_errors_alike():
        raise RuntimeError("GET was unable to find an engine to execute this computation")
    assert error.type is raised


def test_only_a_pass_is_remembered_and_only_for_its_machine(machine):
    def checked(precision=torch.bfloat16):
        machine.ran.clear()
        verification.verified_executor(CUDA, precision, compiles=False)
        return machine.ran

    assert checked() == ["kernels", "captured"] and checked() == [] and checked(torch.float32) != []
    machine.name = "another driver"
    assert checked() == ["kernels", "captured"]
    machine.broken = lambda name: name == "captured"
    assert verification.fault_of(CUDA, torch.bfloat16, "captured steps") == "no"  # as `doctor` finds it
    assert checked() == ["captured", "uncaptured"] and checked() == ["captured"]


@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_fp32_turns_tf32_off_and_puts_the_callers_choice_back(matmul):
    torch.set_float32_matmul_precision(matmul)
    try:
        with exact_fp32(torch.float32):
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == matmul
    finally:
        torch.set_float32_matmul_precision("highest")
