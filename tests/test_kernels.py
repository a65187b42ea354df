"""The kernels against their torch twins, and as they compile for real GPUs."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ktg_fast import GraphLoss
from ktg_fast.data.augment import Augmentation, cut_with_torch

from .parts import ROOT, relative_error
from .test_loss import inputs
from .test_loss_in_loops import GRAPH

pytest.importorskip("triton")
from ktg_fast.kernels import graph_loss as fused
from ktg_fast.kernels.attention_map import attention_map
from ktg_fast.kernels.cut_batch import bound_cut_batch

CONVOLUTIONS = {"convolution_kernel", "convolution_grad_kernel"}


def compiled(capability, *models):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability), *models]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_convolutions_use_tensor_cores_and_wide_loads_and_do_not_spill(capability):
    rows = compiled(capability, "resnet14", *["wrn16_2", "abn_resnet8"] * (capability == 90))
    assert {row["kernel"] for row in rows} == CONVOLUTIONS | {"update_kernel"}
    assert [row for row in rows if row["STACK"] or row["LOCAL"] or row["float atomics"]] == []
    rows = [row for row in rows if row["kernel"] in CONVOLUTIONS]
    assert all(row["tensor cores"] and row["shared"] <= 99 << 10 for row in rows)  # what any sm_8x allows
    assert {row["channels"] for row in rows if not row["128-bit loads"]} <= {3}
    assert any(row["ordered ticket"] for row in rows)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_other_kernel_compiles_without_spills(capability):
    rows = compiled(capability)
    defined = {
        line.split()[1].partition("(")[0]
        for path in (ROOT / "kernels").glob("*.py")
        for line in path.read_text().splitlines()
        if line.startswith("def ") and "_kernel(" in line
    }
    assert {row["kernel"] for row in rows} == defined - CONVOLUTIONS - {"update_kernel"}
    assert [row for row in rows if row["STACK"] or row["LOCAL"] or row["shared"] > 48 << 10] == []


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "ktg_fast":
            self.ours.append(args)
        return func(*args, **kwargs or {})


def launches(device):
    logits, labels, maps = (x.to(device) for x in inputs(2, 3, 131))
    with Calls() as calls:
        GraphLoss(GRAPH, "triton")(logits.requires_grad_(), labels, maps, aux=[logits[0], None]).total.backward()
    return calls.ours


def test_loss_and_gradient_are_one_launch_of_a_sound_operator(kernel_device):
    (arguments,) = launches(kernel_device)
    assert set(torch.library.opcheck(fused.graph_loss, arguments).values()) == {"SUCCESS"}


def test_the_loss_fills_its_outputs_and_writes_nowhere_else(kernel_device, monkeypatch):
    (arguments,) = launches(kernel_device)
    expected, make, guarded = fused.graph_loss(*arguments), fused._outputs, []

    def between_guards(*given):
        outputs = []
        for index, output in enumerate(make(*given)):
            guarded.append(torch.full((output.numel() + 2048,), 7.0, device=output.device))
            outputs.append(guarded[-1][1024:-1024].view(output.shape).fill_(torch.nan if index < 2 else 0))
        return tuple(outputs)

    monkeypatch.setattr(fused, "_outputs", between_guards)
    assert all(map(torch.equal, fused.graph_loss(*arguments), expected))
    assert all((whole[:1024] == 7).all() and (whole[-1024:] == 7).all() for whole in guarded)


@pytest.mark.parametrize("power", [1.0, 2.0, 2.5, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
def test_attention_map(kernel_device, power, dtype, layout):
    torch.manual_seed(0)
    features = (
        torch.randn(3, 67, 5, 6, device=kernel_device)
        .mul(torch.rand(3, 67, 5, 6, device=kernel_device) > 0.2)
        .to(dtype)
    )
    features = {
        "contiguous": features,
        "channels_last": features.to(memory_format=torch.channels_last),
        "sliced": features[:, 1:, :, ::2],
    }[layout]
    exact = features.double().requires_grad_()
    found, expected = attention_map(features.requires_grad_(), power), exact.abs().pow(power).mean(1)
    upstream = torch.randn_like(found.mT).mT
    assert relative_error(found, expected) < 1e-5
    gradients = (
        torch.autograd.grad(found, features, upstream)[0],
        torch.autograd.grad(expected, exact, upstream.double())[0],
    )
    assert relative_error(*gradients) < max(1e-5, torch.finfo(dtype).eps)


def test_the_attention_map_operator_is_sound(kernel_device):
    features = torch.randn(2, 3, 4, 5, device=kernel_device, requires_grad=True)
    assert set(torch.library.opcheck(attention_map, (features, 2.0)).values()) == {"SUCCESS"}


def cut_batch(images, rows, boxes, border, out):
    """As the second of two steps."""
    launch = bound_cut_batch(images, torch.stack([rows * 0, rows]), torch.stack([boxes * 0, boxes]), border, out)
    launch(0)
    launch(1)


@pytest.mark.parametrize("padding", ["reflection", "zeros"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_shifted_batch_is_pad_crop_and_flip(kernel_device, padding, channels):
    images = torch.randint(256, (5, 17, 24, channels), dtype=torch.uint8)
    boxes = torch.from_numpy(Augmentation("shift", True).training_boxes(12, (17, 24), np.random.default_rng(0)))
    rows = torch.arange(12) % 5
    padded = F.pad(
        images[rows].permute(0, 3, 1, 2) / 255, [2] * 4, "reflect" if padding == "reflection" else "constant"
    )
    crops = [
        image[:, 2 + top :, 2 + left :][:, :17, :24]
        for image, (top, left, *_) in zip(padded, boxes.int().tolist(), strict=True)
    ]
    expected = torch.stack([crop.flip(2) if box[4] else crop for crop, box in zip(crops, boxes, strict=True)])
    assert 0 < boxes[:, 4].sum() < 12 and set(boxes[:, :2].flatten().tolist()) == {-2, -1, 0, 1, 2}
    for cut in (cut_batch, cut_with_torch):
        out = torch.full((12, channels, 17, 24), torch.nan, device=kernel_device).to(memory_format=torch.channels_last)
        cut(*(x.to(kernel_device) for x in (images, rows, boxes)), padding, out)
        assert (out.cpu() - expected).abs().max() < 1e-5


def test_a_resized_crop_is_bilinear(kernel_device):
    images = torch.randint(256, (4, 20, 23, 3), dtype=torch.uint8, device=kernel_device)
    boxes = torch.from_numpy(Augmentation("crop", True).training_boxes(4, (20, 23), np.random.default_rng(0))).to(
        kernel_device
    )
    boxes[0] = torch.tensor([0, 0, 20, 23, 0])
    found, twin = torch.full((2, 4, 3, 15, 31), torch.nan, device=kernel_device)
    cut_batch(images, torch.arange(4, device=kernel_device), boxes, "border", found)
    cut_with_torch(images, torch.arange(4, device=kernel_device), boxes, "border", twin)
    assert (found - twin).abs().max() < 1e-4
    assert (
        found[:1] - F.interpolate(images[:1].permute(0, 3, 1, 2) / 255, (15, 31), mode="bilinear")
    ).abs().max() < 1e-4
