"""All that a job's graphs share: data on the device, models, slots and settings. It is made once."""

import gc
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..data import DataLike, DeviceImages, Feed, open_data
from ..engine import Batches, Executor, SlotPool, SlotSpec, executor_for
from ..engine.compiling import interruptible, pays_to_compile
from ..engine.cuda import STREAMS
from ..engine.pool import slot_specs
from ..engine.optimizer import NodeOptimizer
from ..errors import InputError
from ..files import cache_folder, digest, file_digest
from ..graph import Graph, Node, Optimization
from ..hardware import core_count, exact_fp32, free_memory, pick_device, pick_precision
from ..loss import GraphLoss
from ..seeding import derive_seed
from .events import Callback
from .node_models import Blueprints, NodeModel, NodeModels, CustomModels, about, state_digest
from .scheduler import Limit, stopping_on_signals
from .settings import OF_THE_MACHINE, Settings

T = TypeVar("T")
_EVALUATION_PIXELS = {"cuda": 1 << 20, "cpu": 1 << 17}  # a batch; a CPU does best while a layer fits its cache
_FINE_TUNING = 0.1
_MOST_LANES = 8


class Setup:
    """With `validation`, that share of the training data is held out and the test split is never read.

    `alone` is the job's graph, if it runs only one at a time. `runs` is the job's work, in whole runs.
    """

    def __init__(
        self,
        data: DataLike,
        settings: Settings,
        nodes: Iterable[tuple[str, Node]],
        *,
        models: CustomModels | None = None,
        allow_code: bool = False,
        validation: float | None = None,
        alone: Graph | None = None,
        runs: float = 1,
        teachers: Path | None = None,
        callbacks: Sequence[Callback] = (),
        executor: Executor | None = None,
    ) -> None:
        self._executor, self._alone, self._nodes, self._runs = executor, alone, list(nodes), runs
        self.device = executor.device if executor else pick_device(settings.device)
        blueprints = Blueprints(models, allow_code)
        used = [blueprints.of(name, node) for name, node in self._nodes]
        self.data = open_data(data)
        size = settings.size_for(self.data, used)
        asked = {key: value for key, value in settings.to_dict().items() if key not in OF_THE_MACHINE}
        self.settings = settings = settings.resolved(self.data, size)
        self.shape = self.data.channels, *size

        stored = settings.augmentation.stored_size(size)
        if validation is None:
            train, held_out = self.data.train_and_test(stored)
        else:
            train, held_out = self.data.train(stored).divided(validation, derive_seed(settings.seed, "validation"))
        self.split_name = self.data.test_name if validation is None else "validation"
        if len(train) < settings.batch_size:
            raise InputError(
                f"{self.data.name}: has {len(train)} training images, fewer than a batch of {settings.batch_size}; "
                "lower --batch-size"
            )
        self.data_identity = {"train": train.fingerprint, self.split_name: held_out.fingerprint}
        # Kept in each folder, for the commands that start from it.
        self.about = {"data": self.data.name, "source": train.source_digest, "shape": self.shape, "asked": asked}
        most = max(2, _EVALUATION_PIXELS[self.device.type] // math.prod(size))
        evaluation_size = math.ceil(len(held_out) / math.ceil(len(held_out) / most))
        on_device = DeviceImages(train, self.device)
        self.train = Feed(train, on_device, settings.augmentation, settings.batch_size)
        on_device = on_device if held_out.images is train.images else DeviceImages(held_out, self.device)
        self.held_out = Feed(held_out, on_device, settings.augmentation, evaluation_size)

        normalize = train.statistics() if settings.normalize else None
        self.models = NodeModels(blueprints, self.data.classes, self.shape, normalize, self.device)
        precision = pick_precision(settings.precision, self.device)
        self.batches = Batches(self.shape, settings.batch_size, evaluation_size, precision)
        self.teachers = teachers or cache_folder() / "teachers"
        self.callbacks, self.stop = list(callbacks), threading.Event()
        self._compiles = cache(self._worth_compiling)
        self._helper = ThreadPoolExecutor(1, "ktg-helper")

    @cached_property
    def pool(self) -> SlotPool:
        """Made at first use, so that a fault in the graph's models comes from `check`."""
        alone = self.specs(self._alone)[1] if self._alone else ()
        compiles = any(self._compiles(self.models.of(name, node)) for name, node in self._nodes)
        executor = self._executor or executor_for(
            self.device, self.batches.precision, alone, compiles=compiles, verify=self.settings.verify
        )
        return SlotPool(executor, self.batches)

    def _worth_compiling(self, model: NodeModel) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        steps = self._runs * self.settings.epochs * self.train.steps
        return pays_to_compile(model.template.module, model.traits.values * self.batches.size, steps)

    def emit(self, event: object) -> None:
        for callback in self.callbacks:
            callback(event)

    def background(self, work: Callable[..., T], *args: Any) -> Future[T]:
        """For files and studies, which must not hold up the thread that feeds the device."""
        return self._helper.submit(work, *args)

    def optimization(self, name: str, node: Node) -> Optimization:
        options = self.settings.overridden_by(node.training)
        if options.lr is None and self.models.blueprints.of(name, node).pretrained:
            return options.model_copy(update={"lr": options.base_lr * _FINE_TUNING})
        return options

    def specs(self, graph: Graph) -> tuple[list[NodeModel], list[SlotSpec]]:
        models = {name: self.models.of(name, node) for name, node in graph.nodes.items()}
        described = {name: (model.blueprint.name, model, model.traits) for name, model in models.items()}
        options = {name: self.optimization(name, node) for name, node in graph.nodes.items()}
        compiled = [name for name, model in models.items() if self._compiles(model)]
        return list(models.values()), slot_specs(graph, described, options, compiled)

    def check(self, graph: Graph) -> None:
        """Raise now whatever training this graph would raise later."""
        given = tuple(n for n, node in graph.nodes.items() if self.models.blueprints.instance(n, node) is not None)
        if len({id(self.models.blueprints.instance(n, graph.nodes[n])) for n in given}) < len(given):
            raise InputError("models: one module cannot be several nodes; give a factory, or a module for each node")
        if not graph.is_informed(given):
            raise InputError(f'no label or teacher reaches the target "{graph.target}"; add an edge from `label`')
        GraphLoss(graph)
        self.specs(graph)
        for name, node in graph.nodes.items():
            self.check_node(name, node, trains=name in graph.trained or self.needs_teaching(name, node))

    def check_node(self, name: str, node: Node, trains: bool) -> None:
        model = self.models.of(name, node)
        with about(name):
            if node.weights:
                self.models.stored(model, node.weights)
            if trains:
                NodeOptimizer(
                    [torch.zeros(2, 2) for p in model.template.parameters() if p.requires_grad][:1],
                    self.optimization(name, node),
                )

    def needs_teaching(self, name: str, node: Node) -> bool:
        """Whether the node, if frozen, has to be trained alone first."""
        return not (node.weights or node.stage or self.models.blueprints.instance(name, node) is not None)

    def node_identity(self, name: str, node: Node) -> dict[str, Any]:
        """The node with its files and code named by their content."""
        model, identity = self.models.of(name, node), node.in_full()
        identity["model"] = model.blueprint.name
        if node.weights:
            identity["weights"] = file_digest(node.weights)
        if model.blueprint.custom:
            identity["code"] = model.traits.fingerprint
            identity["starting weights"] = state_digest(self.models.fresh(model, 0))
        return identity

    def identity(self) -> dict[str, Any]:
        settings = {key: value for key, value in self.settings.in_full().items() if key not in OF_THE_MACHINE}
        return {
            "data": self.data_identity | {"classes": digest(self.data.classes)},
            "settings": settings | {"shape": self.shape},
        }

    def limit(self, parallel: int | None, nodes: Iterable[tuple[str, Node]], per_graph: int) -> Limit:
        """How many graphs of `per_graph` of these nodes to run at once."""
        if parallel is not None:
            if parallel < 1:
                raise InputError(f"parallel: must be at least 1, not {parallel}")
            return Limit(parallel, self._free_slots)
        largest = max(self._slot_bytes(self.models.of(name, node)) for name, node in nodes)
        # Half of what fits: the pool also holds idle slots of the other models.
        most = max(1, free_memory(self.device) // (2 * per_graph * largest))
        if self.device.type == "cuda":
            return Limit(min(most, _MOST_LANES, max(1, STREAMS // (per_graph + 1))), self._free_slots)
        return Limit(min(most, math.ceil(core_count() / max(1, per_graph - 1)) + 1), self._free_slots)

    def _slot_bytes(self, model: NodeModel) -> int:
        batches = self.batches
        activations = (
            model.traits.values * batches.precision.itemsize * (batches.size * 2 + batches.evaluation_size // 4)
        )
        return activations + 20 * sum(p.numel() for p in model.template.parameters())

    def _free_slots(self) -> None:
        self.pool.shrink()
        if self.device.type == "cuda":
            gc.collect()  # a slot's passes refer to it
            torch.cuda.empty_cache()

    @contextmanager
    def running(self, keep_slots: bool = False) -> Iterator[None]:
        """Signals and PyTorch's global switches belong to the job while it runs."""
        self.stop.clear()
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(_cuda_switches(self.device, self.settings.deterministic))
                stack.enter_context(exact_fp32(self.batches.precision))
            if self.pool.executor.compiles:  # making the pool checks the device, which a signal may simply end
                stack.enter_context(interruptible(self.stop))
            stack.enter_context(stopping_on_signals(self.stop))
            if not keep_slots:
                stack.callback(self._free_slots)
            yield


@contextmanager
def _cuda_switches(device: torch.device, deterministic: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        cudnn.benchmark = before[0]
        torch.use_deterministic_algorithms(before[1])
