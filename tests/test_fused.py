"""The fused convolutions against float64 PyTorch: a launch at a time, whole networks, and whole runs."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import ktg_fast
from ktg_fast import Classifier, Engine, build_model
from ktg_fast.engine.optimizer import NodeOptimizer
from ktg_fast.kernels.tilings import INTERPRETER, TILINGS, Tiling, tilings_for

from .fusing import SGD, Guarded, shuffled, slot_of, true_bfloat16
from .parts import colours, graph_of, relative_error, same_weights, weights_of

pytest.importorskip("triton")
from ktg_fast.engine.fused.layers import Fusion, Pending, Term, Workspace, convolve
from ktg_fast.kernels.update import Update

SMALL_TILES = Tiling(16, 16, 16, 16, 4, 1, split=16)  # so that small tensors take many programs
EVERY = [SMALL_TILES, *(TILINGS[name] for name in TILINGS if name != INTERPRETER)]


FP32 = {"cpu": INTERPRETER, "cuda": "32x32"}


def summed(workspace, layer, name):
    parameter = layer.get_parameter(name)
    return workspace.gradients[layer, name].sum(0).as_strided(parameter.shape, parameter.stride())


class Layers(nn.Module):
    """All that one convolution can take on: two normalised terms, a ReLU, other readers, an addend, a BatchNorm."""

    def __init__(self, channels, outputs, size, stride):
        super().__init__()
        self.left, self.right = (nn.Conv2d(3, channels, 1, bias=False) for _ in "lr")
        self.conv = nn.Conv2d(channels, outputs, size, stride, size // 2, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(n) for n in (channels, channels, outputs))
        self.last = nn.Conv2d(outputs, 2, 1, bias=False)
        for norm in self.norms:
            nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.uniform_(norm.bias, -1, 1)

    def forward(self, x, addend):
        active = (self.norms[0](self.left(x)) + self.norms[1](self.right(x))).relu()
        out = self.conv(active) + addend
        return active, out, self.last(self.norms[2](out))

    def fused(self, workspace, x, addend):
        def launch(source, layer, **more):
            return convolve(workspace, Fusion(source, layer.weight, layer.stride[0], layer, **more))

        left, right = (
            launch(Pending((Term(x),)), layer, norm=norm)[1]
            for layer, norm in zip((self.left, self.right), self.norms, strict=False)
        )
        active = Pending(left.terms + right.terms, relu=True, shared=True)
        out, normalized = launch(active, self.conv, addend=addend, norm=self.norms[2])
        return [value.terms[0].tensor for value in (active, out, launch(normalized, self.last)[0])]


def launches_against_float64(device, shape, channels, outputs, size, stride, tiling, offset=0.0):
    """Every result, and its error."""
    torch.manual_seed(0)
    with Guarded() as guards:
        layers = Layers(channels, outputs, size, stride).to(device, memory_format=torch.channels_last)
        x = torch.randn(shape[0], 3, *shape[1:], device=device) + offset
        addend = torch.randn_like(F.conv2d(x, x.new_zeros(outputs, 3, 1, 1), stride=stride)) + offset
        exact, workspace = copy.deepcopy(layers).double(), tiling and Workspace(tiling._replace(dtype=torch.float32))
        leaves = [[leaf.to(dtype, copy=True).requires_grad_() for leaf in (x, addend)] for dtype in (x.dtype, float)]
        found = layers.fused(workspace, *leaves[0]) if tiling else list(layers(*leaves[0]))
        expected = exact(*leaves[1])
        upstream = [torch.randn_like(out) for out in found]
        torch.autograd.backward(found, upstream)
        torch.autograd.backward(expected, [gradient.double() for gradient in upstream])
    found += [leaf.grad for leaf in leaves[0]] + list(layers.buffers())
    owned = [(layer, *item) for layer in layers.modules() for item in layer.named_parameters(recurse=False)]
    found += [summed(workspace, layer, name) if tiling else parameter.grad for layer, name, parameter in owned]
    expected += (*(leaf.grad for leaf in leaves[1]), *exact.buffers(), *(p.grad for p in exact.parameters()))
    assert guards.intact()
    return torch.tensor([relative_error(*pair) for pair in zip(found, expected, strict=True)]), found


@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(3, 7), st.integers(1, 6)),
    channels=st.sampled_from([1, 5, 16, 24]),
    outputs=st.sampled_from([3, 16, 20]),
    size=st.sampled_from([1, 3]),
    stride=st.integers(1, 2),
    tiling=st.sampled_from(EVERY),
)
@example((2, 5, 4), 24, 20, 3, 2, SMALL_TILES)
@example((2, 7, 6), 5, 3, 5, 3, SMALL_TILES)
@example((3, 9, 5), 80, 72, 3, 1, EVERY[-1])
def test_each_launch_matches_float64(kernel_device, shape, channels, outputs, size, stride, tiling):
    assert launches_against_float64(kernel_device, shape, channels, outputs, size, stride, tiling)[0].max() < 1e-4


def test_a_large_mean_with_a_small_spread_keeps_its_variance(kernel_device):
    """Sums of squares in float32 would leave nothing of it."""
    fused, stock = (
        launches_against_float64(kernel_device, (2, 9, 5), 16, 16, 3, 1, tiling, offset=3000.0)[0]
        for tiling in (SMALL_TILES, None)
    )
    assert fused[:3].max() < 2e-3 and (fused < 5 * stock + 1e-3).all()


def test_the_order_of_the_programs_changes_no_bit(kernel_device, monkeypatch):
    """With many splits, more tiles than the last program reads at a time, and 64-bit offsets."""
    monkeypatch.setattr("ktg_fast.kernels.convolution._LARGEST_INT32_TENSOR", 1)
    if kernel_device == "cpu":  # compiled kernels hold their globals fixed
        monkeypatch.setattr("ktg_fast.kernels.batch_norm._PARTS", pytest.importorskip("triton.language").constexpr(32))
    results = []
    for seed in range(3):
        with shuffled(seed):
            error, found = launches_against_float64(kernel_device, (2, 7, 5), 20, 20, 1, 1, SMALL_TILES)
        assert error.max() < 1e-4
        results.append(dict(enumerate(found)))
    assert same_weights(results[0], results[1]) and same_weights(results[0], results[2])


@pytest.mark.parametrize("splits", [1, 8, 19])
def test_the_update_adds_every_split(kernel_device, splits):
    with Guarded() as guards:
        parts = [torch.randn(splits, size, device=kernel_device) for size in (1, 512, 1030)]
        Update(parts, sums := [torch.empty_like(part[0]) for part in parts], (), None)()
    assert guards.intact() and relative_error(torch.cat(sums), torch.cat(parts, 1).sum(0)) < 1e-6


def in_float64(slot):
    network = slot.spec.model.build().double().to(slot.inputs.device)
    options = slot.spec.optimization
    if options is None:
        return network, None
    arguments = NodeOptimizer([torch.zeros(1)], options).inner.defaults
    kept = {key: arguments[key] for key in ("momentum", "nesterov", "weight_decay", "eps") if key in arguments}
    return network, type(slot.optimizer.inner)(network.parameters(), lr=1, **kept)


INSIDE = ["conv1", "layer1.0.bn1", "layer1.0.conv2", "layer2.0.bn2", "layer2.0.downsample", "layer2"]
ADAMW, RMSPROP = ({"optimizer": name, "optimizer_options": {"eps": 1.0}} for name in ("adamw", "rmsprop"))


@pytest.mark.parametrize(
    ("model", "shape", "more"),
    [
        ("resnet14", (2, 3, 7, 6), {"taps": ["layer3"]}),
        ("resnet8", (3, 1, 5, 8), {"taps": INSIDE, "options": ADAMW}),
        ("wrn16_1", (2, 3, 6, 7), {"taps": ["final"], "options": SGD | {"nesterov": False}}),
        ("wrn10_2", (2, 1, 5, 5), {"taps": INSIDE, "options": RMSPROP}),
        ("abn_resnet8", (3, 3, 5, 7), {"taps": ["last"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_network_matches_float64_in_outputs_gradients_statistics_and_weights(kernel_device, model, shape, more):
    torch.manual_seed(0)
    with Guarded() as guards, shuffled(0):
        slot = slot_of(model, FP32[kernel_device], shape, torch.float32, kernel_device, captures=False, **more)
        (exact, optimizer), errors = in_float64(slot), {}
        for step, lr in enumerate((0.01, 0.03)):
            before = copy.deepcopy(slot.weights())
            exact.module.load_state_dict(before)
            slot.forward(images := torch.randn(shape, device=kernel_device), 0)
            out = exact(images.double(), more["taps"])
            expected = {"logits": out.logits, "aux": out.aux} | {f"layers/{k}": x for k, x in out.features.items()}
            errors |= {(step, name): relative_error(x, expected[name]) for name, x in slot.outputs.items()}
            upstream = {name: gradient.normal_().double() for name, gradient in slot.gradients.items()}
            slot.backward(lr)
            optimizer.zero_grad()
            torch.autograd.backward([expected[name] for name in upstream], list(upstream.values()))
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            # BatchNorm before BatchNorm makes some of these zero, so their scale has a floor.
            for layer, name in slot._fused.workspace.gradients:
                path = next(path for path, other in slot.network.named_modules() if other is layer)
                gradient = exact.get_parameter(f"{path}.{name}").grad
                apart = summed(slot._fused.workspace, layer, name) - gradient
                errors[step, path, name] = apart.norm() / gradient.norm().clamp_min(0.1)
            for key, wanted in exact.module.state_dict().items():
                change = (wanted - before[key]).double()
                errors[step, key] = (slot.weights()[key] - wanted).double().norm() / change.norm().clamp_min(1e-2)
        slot.evaluate(images, logits := torch.empty_like(slot.evaluation_logits))
    errors["evaluation"] = relative_error(logits, exact.eval()(images.double()).logits)
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {} and guards.intact()


@pytest.mark.parametrize("model", ["resnet8", "wrn10_1", "abn_resnet8"])
@pytest.mark.parametrize("batch_stats", [False, True])
def test_a_frozen_network_matches_and_never_changes(kernel_device, model, batch_stats):
    torch.manual_seed(0)
    module, shape = build_model(model, 5), (2, 3, 6, 5)
    module(torch.randn(shape))  # so that its statistics are not the initial ones
    taps = ["trunk"] if model.startswith("abn") else ["layer2.0.bn2", "layer3"]
    options = {"options": None, "taps": taps, "batch_stats": batch_stats}
    slot = slot_of(module, FP32[kernel_device], shape, torch.float32, kernel_device, **options)
    slot.forward(images := torch.randn(shape, device=kernel_device), 0)
    out = in_float64(slot)[0].train(batch_stats)(images.double(), taps)
    for found, expected in zip(slot.outputs.values(), (out.logits, *out.features.values()), strict=True):
        assert relative_error(found, expected) < 1e-4
    assert same_weights({key: x.cpu() for key, x in slot.weights().items()}, module.state_dict())


def test_a_relu_hides_no_nan(kernel_device):
    slot = slot_of("resnet8", FP32[kernel_device], (2, 3, 4, 4), torch.float32, kernel_device)
    slot.weights()["bn1.bias"][3] = torch.nan
    slot.forward(slot.inputs, 0)
    slot.evaluate(slot.inputs, logits := torch.empty_like(slot.evaluation_logits))
    assert slot.outputs["logits"].isnan().all() and logits.isnan().all()


def test_bfloat16_is_as_close_to_float64_as_the_stock_operators_are(kernel_device):
    torch.manual_seed(0)
    images, errors = torch.randn(4, 3, 6, 6, device=kernel_device), {}
    for tiling in (None, *tilings_for(torch.bfloat16)):
        with true_bfloat16():
            slot = slot_of("resnet8", tiling, images.shape, torch.bfloat16, kernel_device)
            slot.forward(images, 0)
        errors[tiling] = relative_error(slot.outputs["logits"], in_float64(slot)[0](images.double()).logits)
    assert all(1e-4 < error < 2 * errors[None] for error in errors.values())


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", tilings_for(torch.bfloat16))
@pytest.mark.parametrize("model", ["resnet8", "wrn10_1"])
def test_unguarded_steps_of_many_programs_repeat_bit_for_bit(model, tiling):
    """compute-sanitizer runs this one, since it would take guard values for a tensor's own."""
    slot = slot_of(model, tiling, (33, 3, 15, 17), torch.bfloat16, "cuda", captures=False)
    images, start, ends = torch.randn_like(slot.inputs), copy.deepcopy(slot.weights()), []
    slot.gradients["logits"].normal_()
    for _ in range(3):
        slot.load(start)
        slot.forward(images, 0)
        slot.backward(0.1)
        slot.evaluate(images, logits := torch.empty_like(slot.evaluation_logits))
        ends.append(copy.deepcopy(slot.weights()) | {"logits": logits})
    assert same_weights(ends[0], ends[1]) and same_weights(ends[0], ends[2])


@pytest.fixture
def fusable(kernel_device):
    return {"device": kernel_device, "precision": "fp32", "verify": False}


def test_a_short_run_follows_the_stock_one_resumes_and_exports(tmp_path, fusable):
    graph = graph_of({"a": "resnet8", "b": "tests.parts:tiny"}, "label a", "label b", ("b a", {"attention": "closer"}))
    options = fusable | {"epochs": 2, "batch_size": 4, "lr": 0.01, "allow_code": True, "deterministic": True}
    data = colours(train=12, test=4)

    def stop(event):
        if isinstance(event, ktg_fast.Step) and event.step == 4:
            signal.raise_signal(signal.SIGTERM)

    for kernels in ("stock", "fused"):
        ktg_fast.train(graph, data, tmp_path / kernels, kernels=kernels, **options)
    stock, fused = weights_of(tmp_path / "stock"), weights_of(tmp_path / "fused")
    assert max(relative_error(fused[key], stock[key]) for key in stock) < 5e-3 and not same_weights(stock, fused)
    with pytest.raises(ktg_fast.Interrupted):
        ktg_fast.train(graph, data, tmp_path / "stopped", kernels="fused", callbacks=[stop], **options)
    result = ktg_fast.train(graph, data, tmp_path / "stopped", kernels="fused", **options)
    assert same_weights(weights_of(tmp_path / "stopped"), fused)
    assert Classifier.load(tmp_path / "stopped", allow_code=True).evaluate(data)["accuracy"] == result.accuracy


def test_peers_train_side_by_side_at_the_default_precision(tmp_path, fusable):
    def losses(kernels):
        seen, options = [], fusable | {"precision": "auto", "epochs": 1, "batch_size": 8, "lr": 0.01}
        graph, data = ktg_fast.preset("mutual", ["resnet8"] * 2), colours(train=16, test=4)
        ktg_fast.train(graph, data, tmp_path / kernels, kernels=kernels, callbacks=[seen.append], **options)
        return [event.losses for event in seen if isinstance(event, ktg_fast.Epoch)]

    assert 0 < relative_error(losses("fused"), losses("stock")) < 0.05


def test_the_engine_trains_the_callers_module_on_the_fused_kernels(fusable):
    torch.manual_seed(0)
    start, x, found = build_model("resnet8", 4), torch.rand(4, 3, 6, 6), []
    for kernels in ("stock", "fused"):
        with Engine(
            graph_of("a", "label a"), [module := copy.deepcopy(start)], x, kernels=kernels, **fusable
        ) as engine:
            engine.step(x, torch.arange(4))
            found.append(engine.predict(x[:3]))
        assert not torch.equal(module.conv1.weight.cpu(), start.conv1.weight)
    assert 0 < relative_error(*found) < 1e-3
