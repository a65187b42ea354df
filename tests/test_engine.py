"""The real orchestration against a plain PyTorch loop: replayed and race-checked, on threads, and on a GPU."""

import contextlib
import copy
import logging
import random

import pytest
import torch
from torch import nn

from ktg_fast import Engine, InputError, Settings, build_model, preset, register_edge_loss
from ktg_fast.bench.eager import Eager
from ktg_fast.bench.stock import Workload
from ktg_fast.data import Batch
from ktg_fast.engine.cpu import CpuExecutor
from ktg_fast.engine.cuda import CudaExecutor
from ktg_fast.engine.optimizer import NodeOptimizer
from ktg_fast.hardware import exact_fp32
from ktg_fast.loss.reference import reference_losses
from ktg_fast.resolving.job import resolve_job
from ktg_fast.training.fitting import Run, fit
from ktg_fast.training.runtime import Runtime
from ktg_fast.training.scheduler import drive_one

from .parts import Branched, colours, dropping, graph_of, relative_error, same_weights, strided, tiny
from .replaying import Race, Replaying

MODELS = {"tiny": tiny, "strided": strided, "branched": Branched, "dropping": dropping}
MODELS["unusual"] = lambda num_classes: Unusual(num_classes)
GRAPH = graph_of(
    {"a": "tiny", "b": {"model": "branched", "training": {"optimizer": "adamw", "lr": 0.01}}, "teacher": "strided"},
    "label a",
    ("label b", {"gate": "linear"}),
    ("b a", {"gate": "linear", "attention": "closer", "attention_weight": 5}),
    ("a b", {"prob": "apart", "gate": "falling"}),
    ("teacher a", {"gate": "correct", "temperature": 4, "attention": "closer"}),
    "label ensemble",
    attention={"windows": [3]},
)
# 30 steps, with a rate that changes at every one.
OPTIONS = {
    "recipe": "accv",
    "epochs": 3,
    "batch_size": 4,
    "schedule": "cosine",
    "warmup": 0.5,
    "precision": "fp32",
    "label_smoothing": 0.1,
}


class Prepared:
    def __init__(self, executor, graph=GRAPH, images=(40, 13), **options):
        data, settings = colours(train=images[0], test=images[1]), Settings.from_dict(OPTIONS | options)
        self.job = resolve_job(data, settings, graph.nodes.items(), models=MODELS)
        self.runtime, self.executor = Runtime(self.job, executor=executor), executor

    def work(self, graph):
        return Workload.of(self.job, self.runtime, graph)


def prepared(executor, graph=GRAPH, **options):
    return Prepared(executor, graph, device=str(executor.device), **options)


def trained(setup, folder, graph=GRAPH, seed=0, rungs=None, **advance):
    run = Run(
        "run",
        setup.job.plan(graph),
        list(setup.work(graph).starts.values()),
        seed,
        setup.job.settings.epochs,
        folder,
        rungs,
    )
    with (
        setup.runtime.running(keep_slots=True),
        setup.executor if isinstance(setup.executor, Replaying) else contextlib.nullcontext(),
    ):
        return drive_one(lambda: fit(setup.runtime, run, **advance), setup.runtime.stop)


def flat(state):
    return {key: value for key, value in state.tensors.items() if "/weights/" in key}


def plain_loop(setup, graph=GRAPH):
    work, epochs = setup.work(graph), setup.job.settings.epochs
    loop, feed, losses = Eager(work), work.train, []
    batch = Batch(torch.empty(4, 3, 8, 8, device=work.device), torch.empty(4, dtype=torch.long, device=work.device))
    for step, fill in enumerate(fill for epoch in range(epochs) for fill in feed.training(0, epoch + 1)):
        fill(batch)
        for name, optimizer in zip(graph.trained, loop.optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = work.options[name].lr_at(step, feed.steps, epochs)
        with exact_fp32(torch.float32):
            losses.append(loop.step(batch.images, batch.labels, (step + 1) / (feed.steps * epochs)))
    states = enumerate(node.network.module.state_dict() for node in loop.nodes)
    weights = {f"{n}/weights/{key}": value for n, state in states for key, value in state.items()}
    return weights, torch.tensor(losses).view(epochs, feed.steps, -1).mean(1)


def distance_from_plain(setup, folder, graph=GRAPH):
    state, (weights, losses) = trained(setup, folder, graph), plain_loop(setup, graph)
    errors = [relative_error(value, weights[key]) for key, value in flat(state).items() if value.any()]
    return max([*errors, relative_error([epoch.losses for epoch in state.history], losses)])


def cuda(**options):
    return CudaExecutor(torch.device("cuda", 0), **options)


EXECUTORS = [
    pytest.param(Replaying, id="replaying"),
    pytest.param(CpuExecutor, id="threads"),
    pytest.param(lambda: CpuExecutor(None), id="in turn"),
    pytest.param(cuda, id="cuda", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_30_steps_match_a_plain_loop(executor, tmp_path):
    setup = prepared(executor())
    assert setup.job.steps == 30
    assert distance_from_plain(setup, tmp_path) < 1e-3


@pytest.mark.parametrize(
    ("cores", "models", "threads"),
    [
        (2, ["resnet8"], None),
        (2, ["resnet8"] * 2, 1),
        (2, ["resnet8"] * 3, 1),
        (2, ["resnet8", "resnet32"], None),
        (4, ["resnet8"] * 3, None),
        (16, ["resnet8"] * 3, 5),
    ],
)
def test_on_a_cpu_nodes_take_turns_where_sharing_would_idle_cores(cores, models, threads, monkeypatch):
    monkeypatch.setattr("ktg_fast.engine.devices.core_count", lambda: cores)
    graph, settings = preset("independent", models), Settings.from_dict({"device": "cpu"})
    job = resolve_job("digits", settings, graph.nodes.items())
    assert Runtime(job, alone=job.plan(graph)).pool.executor.threads_per_node == threads
    assert Runtime(job).pool.executor.threads_per_node == 1


def test_the_callers_autocast_does_not_reach_the_engine():
    graph, losses = graph_of({"a": "m", "b": "m"}, "label a", "label b", "a b"), []
    for enabled in (False, True):
        torch.manual_seed(0)
        modules, batch = [nn.Linear(5, 7), nn.Linear(5, 7)], torch.randn(6, 5)
        with Engine(graph, modules, batch, precision="fp32", executor=CpuExecutor(None)) as engine:
            with torch.autocast("cpu", enabled=enabled):
                engine.step(batch, torch.arange(6))
            losses.append(engine.losses())
    assert torch.equal(*losses)


def test_the_fused_kernel_drives_the_same_steps(kernel_device, tmp_path):
    executor = Replaying(loss_backend="triton") if kernel_device == "cpu" else cuda(loss_backend="triton")
    setup = prepared(executor, images=(8, 4), epochs=1)
    assert distance_from_plain(setup, tmp_path) < 1e-3


def test_removing_any_one_wait_is_a_race(tmp_path, monkeypatch):
    monkeypatch.setattr("ktg_fast.training.checkpoint.SAVING_SHARE", 1e9)  # save after an epoch with no evaluation
    clean = Replaying()
    trained(prepared(clean, epochs=2), tmp_path / "clean", rungs=frozenset())
    assert len(clean.waits) == 6
    assert {"batch", "forward a", "forward teacher", "loss", "backward b", "evaluate a"} <= clean.ranges
    for number, wait in enumerate(clean.waits):
        with pytest.raises(Race):
            trained(prepared(Replaying(without=wait), epochs=2), tmp_path / str(number), rungs=frozenset())


def test_a_rate_that_is_baked_in_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(NodeOptimizer, "set_lr", lambda self, rate: self.inner.param_groups[0].update(lr=rate))
    assert distance_from_plain(prepared(CpuExecutor()), tmp_path) < 1e-3  # harmless without a capture
    assert distance_from_plain(prepared(Replaying()), tmp_path) > 0.1


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_used_slot_is_as_good_as_new_and_costs_nothing(executor, tmp_path):
    nodes = {"a": "dropping", "b": "dropping"}
    graph, other = (
        graph_of(nodes, "label a", "label b", "a b"),
        graph_of(nodes, ("label a", {"gate": "linear"}), "label b"),
    )
    setup = prepared(executor(), graph, epochs=1, deterministic=True)
    first = trained(setup, tmp_path, graph)
    between = trained(setup, tmp_path, other, seed=1)
    assert same_weights(flat(trained(setup, tmp_path, graph)), flat(first))
    assert sum(map(len, setup.runtime.pool._idle.values())) == 2 and not same_weights(flat(between), flat(first))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_paused_run_goes_on_as_if_it_had_not_been(executor, tmp_path):
    setup = prepared(executor(), deterministic=True)
    whole, paused = trained(setup, tmp_path), trained(setup, tmp_path, until=1)
    trained(setup, tmp_path, seed=1, until=1)  # another run takes its slots meanwhile
    for _ in range(2):  # advancing a state does not change it
        ended = trained(setup, tmp_path, state=trained(setup, tmp_path, state=paused, until=2))
        assert same_weights(flat(ended), flat(whole)) and ended.history[-1].losses == whole.history[-1].losses
    assert (paused.step, len(paused.history)) == (10, 1) and not same_weights(flat(paused), flat(whole))


@pytest.mark.parametrize(
    ("captured", "direct"),
    [(Replaying, CpuExecutor), pytest.param(cuda, lambda: cuda(captures=False), marks=pytest.mark.gpu)],
    ids=["replaying", "cuda"],
)
def test_replayed_dropout_draws_what_direct_dropout_does(captured, direct, tmp_path):
    graph = graph_of({"a": "dropping", "b": "dropping"}, "label a", "label b", "a b")
    a, b = (flat(trained(prepared(make(), graph, deterministic=True), tmp_path, graph)) for make in (captured, direct))
    assert max(relative_error(a[key], b[key]) for key in a) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_compiled_resnets_replay_and_never_make_the_host_wait(precision, tmp_path):
    graph = graph_of(
        {"a": "resnet20", "b": "wrn10_1", "t": "resnet14"},
        "label a",
        "label b",
        "a b",
        ("t a", {"attention": "closer"}),
    )
    setup = prepared(cuda(), graph, precision=precision, lr=0.01, compile=True)

    def forbid_syncs(event):
        if hasattr(event, "step"):
            torch.cuda.set_sync_debug_mode("default" if event.step % setup.runtime.train.steps == 0 else "error")

    setup.runtime.callbacks.append(forbid_syncs)
    try:
        fitted = trained(setup, tmp_path, graph)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(fitted.history[0].losses, plain_loop(setup, graph)[1][0]) < 0.15


def test_repeated_blocks_are_compiled_but_not_the_tapped_one(tmp_path):
    graph = graph_of(
        {"a": {"model": "resnet14", "layer": "layer2.1.bn2"}, "b": "tiny"}, "label a", ("b a", {"attention": "closer"})
    )
    setup = prepared(Replaying(), graph, epochs=1, batch_size=40, compile=True)
    trained(setup, tmp_path, graph)
    assert [type(block).__name__ for block in setup.executor.compiled] == ["BasicBlock"] * 5


def test_a_model_that_cannot_be_compiled_still_trains(tmp_path, caplog):
    class Failing(CpuExecutor):
        captures = compiles = True

        def compile(self, blocks):
            for block in blocks:
                block.compile(backend=lambda *_: 1 / 0)

        def capture(self, passes):
            for work in passes:
                work()
            return [lambda seed, work=work: work() for work in passes]

    graph = graph_of({"a": "resnet8"}, "label a")
    assert distance_from_plain(prepared(Failing(), graph, epochs=1, lr=1e-3, compile=True), tmp_path, graph) < 1e-2
    assert caplog.text.count("resnet8 is slower because it cannot be compiled") == 1


class Awkward(nn.Module):
    total = 0

    def __init__(self, habit):
        super().__init__()
        self.net, self.habit, self.calls = nn.Linear(5, 3), habit, 0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        return self.net(self.habit(self, x))


def counts_calls(module, x):
    module.calls += 1
    return x * (1 + 1e-3 * module.calls)


def rebinds(module, x):
    module.level = module.level + x.mean()
    return x


def warms_up(module, x):
    module.calls += 1
    return x * (module.calls > 100)


def remembers(module, x):
    before, module.last = getattr(module, "last", x), x.detach().clone()
    return x + before


def averages(module, x):
    return x - vars(module).setdefault("mean", torch.zeros(5)).lerp_(x.mean(0), 0.1)


def logs(module, x):
    vars(module).setdefault("log", {"sizes": []})["sizes"].append(len(x))
    return x


def counts_in_its_class(module, x):
    Awkward.total += not module.training
    return x


HABITS = {
    "changes calls": warms_up,
    "changes last": remembers,
    "changes mean": averages,
    "changes log.sizes": logs,
    "changes Awkward.total": counts_in_its_class,
    "on the host": lambda module, x: x / x.max().item(),
    r"(tolist)": lambda module, x: x * x.tolist()[0][0],
    "depends on the data": lambda module, x: x - x[x > 0].mean(),
    "from host data": lambda module, x: x + torch.tensor([1.0, 2, 3, 4, 5], device=x.device),
    "random numbers in Python": lambda module, x: x * random.uniform(0.9, 1.1),
    "other operators": counts_calls,
    "replaces a buffer": rebinds,
}


@pytest.mark.parametrize("reason", HABITS)
def test_a_model_that_cannot_be_captured_still_trains(reason, caplog):
    torch.manual_seed(0)
    module, x, y = Awkward(HABITS[reason]), torch.randn(6, 5), torch.arange(6) % 3
    before, executor = module.net.weight.clone(), Replaying(may_read=True)
    with caplog.at_level(logging.WARNING), Engine(graph_of("a", "label a"), [module], x, executor=executor) as engine:
        engine.step(x, y)
    (line,) = caplog.messages
    assert "cannot be captured" in line and reason in line
    assert executor.captured == 0 and not torch.equal(module.net.weight, before)
    assert module.calls <= 1  # the probe's calls do not count


def keeps_features(module, x):
    module.features = x * 2
    return module.features


def fills_a_cache(module, x):
    module.size = x.shape[1:]
    return x


@pytest.mark.parametrize("habit", [keeps_features, fills_a_cache])
def test_python_state_that_decides_nothing_does_not_stop_a_capture(habit):
    executor = Replaying()
    Engine(graph_of("a", "label a"), [Awkward(habit)], torch.ones(6, 5), executor=executor).close()
    assert executor.captured == 1


class Unusual(nn.Module):
    """A weight that is also read in fp32, one used twice, one that is fixed, and a BatchNorm that runs twice."""

    def __init__(self, num_classes):
        super().__init__()
        self.body, self.norm = tiny(8), nn.BatchNorm1d(8)
        self.read, self.twice, self.fixed = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, num_classes)

    def forward(self, x):
        x = self.norm(self.twice(self.norm(self.twice(self.read(self.body(x))))))
        self.unused(x)
        return self.head(self.fixed(x)) * self.read.weight.norm()


@pytest.mark.parametrize("model", ["resnet8", "abn_resnet8", "unusual"])
def test_casting_all_weights_at_once_changes_no_bit(model, tmp_path):
    graph = graph_of({"a": model, "t": model}, "label a", "t a")
    a, b = (
        flat(trained(prepared(make(), graph, epochs=1, batch_size=10, precision="bf16"), tmp_path, graph))
        for make in (Replaying, lambda: CpuExecutor(None))
    )
    assert same_weights(a, b) and any(value == 4 for key, value in a.items() if key.endswith("tracked"))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
def test_the_engine_takes_own_modules_and_batches_that_are_not_images(executor, optimizer):
    torch.manual_seed(0)
    graph, chosen = graph_of("a b", "label a", "label b", ("a b", {"gate": "linear"})), executor()
    chosen.may_read = optimizer == "rmsprop"
    modules = [nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 3)) for _ in range(2)]
    twins = copy.deepcopy(modules)
    options = {"optimizer": optimizer, "lr": 0.01, "momentum": 0, "weight_decay": 0}
    plain = getattr(torch.optim, {"sgd": "SGD", "adam": "Adam", "rmsprop": "RMSprop"}[optimizer])(
        nn.ModuleList(twins).parameters()
    )
    batches, reused = torch.randint(9, (6, 8, 3)), torch.zeros(8, 3, dtype=torch.long)
    watching = chosen if isinstance(chosen, Replaying) else contextlib.nullcontext()
    with watching, Engine(graph, modules, reused, options, precision="fp32", executor=chosen) as engine:
        for step, batch in enumerate(batches, 1):
            engine.step(reused.copy_(batch), batch[:, 0] % 3, progress=step / 6, lr_scale=1 / step)
        losses, logits = engine.losses(), engine.predict(batches.flatten(0, 1)[:19])
    for step, batch in enumerate(batches, 1):
        plain.zero_grad()
        per_node, per_edge = reference_losses(
            graph, [twin(batch) for twin in twins], batch[:, 0] % 3, progress=step / 6
        )
        sum(per_node).backward()
        plain.param_groups[0]["lr"] = 0.01 / step
        plain.step()
    assert relative_error(losses, per_edge) < 1e-4
    assert relative_error(logits, torch.stack([twin.eval()(batches.flatten(0, 1)[:19]) for twin in twins])) < 1e-3
    assert relative_error(modules[1][3].weight, twins[1][3].weight) < 1e-4


@pytest.mark.parametrize("executor", EXECUTORS)
def test_with_own_losses_every_backward_ends_before_any_update(executor):
    register_edge_loss("tie", lambda s, d, labels: (s.parameters["weight"] * d.parameters["weight"]).sum())
    graph = graph_of("a b", ("a b", {"loss": "tie"}), ("b a", {"loss": "tie"}))
    modules, chosen = [nn.Linear(2, 2), nn.Linear(2, 2)], executor()
    a, b = (module.weight.detach().clone() for module in modules)
    options = {"lr": 0.5, "momentum": 0, "weight_decay": 0}
    with Engine(graph, modules, torch.ones(2, 2), options, precision="fp32", executor=chosen) as engine:
        engine.step(torch.ones(2, 2), torch.zeros(2, dtype=torch.long))
    assert relative_error(modules[0].weight, a - b / 2) < 1e-6 and relative_error(modules[1].weight, b - a / 2) < 1e-6


def test_an_error_on_a_stream_reaches_the_caller():
    def fragile(module, x):
        if x[0, 0] == 7:
            raise ArithmeticError("seven")
        return x

    engine = Engine(graph_of("a", "label a"), [Awkward(fragile)], torch.ones(2, 5), executor=CpuExecutor())
    engine.step(torch.full((2, 5), 7.0), torch.zeros(2, dtype=torch.long))
    with pytest.raises(ArithmeticError, match="seven"):
        engine.close()


def test_the_engine_refuses_what_cannot_work():
    graph, x, shared = graph_of("a b", "label a", "a b"), torch.ones(4, 3, 8, 8), build_model("resnet8", 5)
    for modules, message in (
        ([shared], "one module for each"),
        ([shared, shared], "share parameters"),
        ([shared, tiny(4)], "class counts differ"),
    ):
        with pytest.raises(InputError, match=message):
            Engine(graph, modules, x, device="cpu")
    with Engine(graph, [shared, tiny(5)], x, device="cpu") as engine, pytest.raises(InputError, match="smaller batch"):
        engine.step(x[:3], torch.zeros(3, dtype=torch.long))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_output_that_the_caller_still_holds_pins_nothing(executor):
    chosen = executor()
    module, x = nn.Linear(3, 2).to(chosen.device), torch.ones(4, 3, device=chosen.device)
    held = module(x)
    with Engine(graph_of("a", "label a"), [module], x, executor=chosen) as engine:
        engine.step(x, torch.zeros(4, dtype=torch.long))
    assert module(x).grad_fn.next_functions[0][0] is not held.grad_fn.next_functions[0][0]
