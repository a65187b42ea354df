"""The fused convolutions against the stock operators, in the same engine. These need a GPU."""

import pytest
import torch
from torch import nn

from ktg_fast.bench.timing import finished
from ktg_fast.engine.cuda import CudaExecutor
from ktg_fast.kernels.tilings import TILINGS, tilings_for

from .cases import QUICK, prepared, search_contest

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
KINDS = {
    "fused": {"kernels": "fused"},
    "stock": {"kernels": "stock", "compile": False},
    "stock, compiled": {"kernels": "stock", "compile": True},
}
REPEATS = 20


@pytest.mark.parametrize("case", ["one ResNet-32", "three-resnet32"])
def test_fused_epoch(contest, device, case):
    contenders = {kind: prepared(case, device, **settings).our_epoch for kind, settings in KINDS.items()}
    for contender in contenders.values():
        finished(contender)
    contest(contenders, rounds=3)


def test_fused_search(keep):
    """Eight trials at once, with all slots built. Stock operators are not compiled, for lack of time."""
    timings = {}
    for kind in ("fused", "stock"):
        race = search_contest(10_700, trials=64, epochs=8, **KINDS[kind])
        seconds = dict(race.ours())["warm"]
        epochs = sum(epochs for _, epochs in race.sample(1))
        timings[kind] = {"median": seconds / epochs, "spread": 0, "rounds": 1}
        keep(timings=timings)


@pytest.mark.parametrize("channels", [16] if QUICK else [16, 32, 64, 128])
def test_fused_layer(contest, device, channels):
    """Forward and backward through convolution, BatchNorm and ReLU, at ResNet-32's and WRN-28-2's shapes."""
    from ktg_fast.engine.fused.network import FusedNetwork

    depth, side = 8, max(8, 512 // channels)
    layers = [(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)) for _ in range(depth)]
    module = nn.Sequential(*(x for pair in layers for x in (*pair, nn.ReLU(inplace=True))))
    module.to(device, memory_format=torch.channels_last)
    x = torch.randn(64, side, side, channels, device=device, dtype=torch.bfloat16).permute(0, 3, 1, 2)

    def replayed(work):
        (replay,) = CudaExecutor(device).capture([work])
        return lambda: [replay(None) for _ in range(REPEATS)]

    def step(forward):
        def work():
            module.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                out = forward(x)
            out.backward(x)

        return replayed(work)

    def fused(tiling):
        network = FusedNetwork(module, TILINGS[tiling])
        return step(lambda x: network(x, ())[0])

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        contenders = {name: fused(name) for name in tilings_for(torch.bfloat16)} | {"cuDNN": step(module)}
    copy = torch.empty_like(x)
    contenders["three copies, the memory floor"] = replayed(lambda: [copy.copy_(x) for _ in range(3 * depth)])
    contest(contenders, rounds=5, repeats=REPEATS * depth)
