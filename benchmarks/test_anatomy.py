"""Where an epoch's time and memory go, and what each part of the design adds."""

import collections
import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ktg_fast.bench.api import profiled
from ktg_fast.bench.contests import baseline
from ktg_fast.bench.timing import finished, in_own_process, seconds
from ktg_fast.engine.cpu import CpuExecutor
from ktg_fast.engine.cuda import CudaExecutor

from .cases import EPOCHS, prepared
from .test_growth import resident_megabytes, warm_epoch


def test_without(contest, device):
    changes = {"everything on": {}, "no bf16": {"precision": "fp32"}}
    if device.type == "cuda":
        switches = {
            "fused loss": {"loss_backend": "torch"},
            "streams": {"overlap": False},
            "replay": {"captures": False},
        }
        changes |= {f"no {part}": {"executor": CudaExecutor(device, **switch)} for part, switch in switches.items()}
        changes["no fused convolutions"] = {"kernels": "stock"}
        changes["no fused convolutions, and no compiling"] = {"kernels": "stock", "compile": False}
    else:
        changes["no streams"] = {"executor": CpuExecutor(None)}
    contest({name: warm_epoch(device, scale=2 / 3, **change) for name, change in changes.items()}, rounds=3)


def contender(kind, case, device, scale):
    """An epoch that first builds its networks, as the engine's first does."""
    ready = prepared(case, device, scale)
    build = functools.cache(lambda: baseline(kind, ready.work))
    return ready.work, ready.our_epoch if kind == "ours" else lambda: build().epoch()


def test_launches_and_host_reads(keep, device):
    """For one step: the difference between a longer and a shorter epoch. On a CPU a launch is an operator call."""

    def count(kind, scale):
        work, epoch = contender(kind, "three-resnet32", device, scale)
        finished(epoch)
        events = profiled(epoch).events()
        if device.type == "cuda":
            launches = sum(
                "LaunchKernel" in e.name or "GraphLaunch" in e.name or "Memcpy" in e.name
                for e in events
                if e.name.startswith("cu")
            )
        else:
            launches = sum(
                e.name.startswith("aten::") and not (e.cpu_parent and e.cpu_parent.name.startswith("aten::"))
                for e in events
            )
        return work.train.steps, launches, sum(e.name == "aten::_local_scalar_dense" for e in events)

    figures = {}
    for kind in ("ours", "eager", "tuned"):
        short, long = (count(kind, steps / EPOCHS["three-resnet32"][3][device.type == "cuda"]) for steps in (2, 4))
        figures[kind] = {
            name: (long[k] - short[k]) / (long[0] - short[0]) for k, name in ((1, "launches"), (2, "host reads"))
        }
    keep(counts=figures)


@pytest.mark.parametrize("case", EPOCHS)
def test_floor(keep, device, case):
    """A step cannot beat five passes over its convolutions' outputs, nor its arithmetic at a large product's rate."""
    ready = prepared(case, device, scale=0.6)
    work, graph, values, operations = ready.work, ready.work.graph, [], 0
    for name in graph.names:
        network = work.network(name)
        passes = 5 if name in graph.trained else 2
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_hook(lambda m, x, y, passes=passes: values.append(passes * y.numel()))
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network.eval()(torch.zeros(1, *ready.job.batches.sample))
        operations += counter.get_total_flops() * (3 if name in graph.trained else 1)
    block, square = (
        torch.zeros(1 << 27, dtype=work.precision, device=device),
        torch.randn(2048, 2048, device=device).to(work.precision),
    )
    probes = {
        "copy": lambda: block[: 1 << 26].copy_(block[1 << 26 :]),
        "product": lambda: square @ square,
        "epoch": ready.our_epoch,
    }
    times = {name: min(seconds(probe) for _ in range(2 if name == "epoch" else 10)) for name, probe in probes.items()}
    images = len(work.train.split) + len(work.held_out.split) / 3  # an evaluated image costs about a third
    keep(
        epoch=times["epoch"],
        memory_floor=images * sum(values) / block.numel() * times["copy"],
        arithmetic_floor=images * operations / (2 * 2048**3) * times["product"],
    )


@pytest.mark.parametrize("case", EPOCHS)
def test_profile(keep, request, device, case):
    """The share of the operators' own time, by kind. On a GPU the trace is kept too."""
    finished(epoch := prepared(case, device, scale=0.2).our_epoch)
    recording, calls = profiled(epoch), collections.defaultdict(list)
    if device.type == "cuda" and (folder := request.config.getoption("--results")):
        recording.export_chrome_trace(str(folder / f"{case}.trace.json.gz"))
    for event in recording.events():
        if (
            device.type == "cuda"
            and event.device_type == torch.autograd.DeviceType.CUDA
            and not event.is_user_annotation
        ):
            calls[event.name].append(event.device_time_total)
        elif device.type == "cpu" and event.name.startswith("aten::"):
            calls[event.name].append(event.self_cpu_time_total)
    total = sum(map(sum, calls.values()))
    keep(
        shares={
            name[:80]: sum(times) / total for name, times in sorted(calls.items(), key=lambda item: -sum(item[1]))[:8]
        }
    )


@pytest.mark.parametrize("case", EPOCHS)
def test_memory(keep, device, case):
    """The peak during a short epoch, above what the process held with its data."""

    def measuring(kind):
        _, epoch = contender(kind, case, device, 0.4 if device.type == "cpu" else 0.05)
        before = resident_megabytes() if device.type == "cpu" else torch.cuda.memory_reserved() >> 20
        finished(epoch)
        peak = resident_megabytes("VmHWM") if device.type == "cpu" else torch.cuda.max_memory_reserved() >> 20
        return lambda: peak - before

    megabytes = {}
    for kind in ("ours", "eager"):
        with in_own_process(lambda kind=kind: measuring(kind)) as result:
            megabytes[kind] = result()
    keep(megabytes=megabytes)
