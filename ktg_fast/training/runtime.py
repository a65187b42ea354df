"""What a job holds while it runs: its data on the device, its slots, a helper thread and the request to stop."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from ..data import DeviceImages, Feed
from ..engine import Executor, SlotPool, StepPlan, executor_for
from ..engine.compiling import interruptible
from ..engine.devices import switches_for
from ..engine.fused.choice import KernelChoice
from ..hardware import free_memory
from ..resolving.job import Job
from .events import Callback
from .scheduler import Limit, stopping_on_signals

T = TypeVar("T")


class Runtime:
    def __init__(
        self,
        job: Job,
        callbacks: Sequence[Callback] = (),
        alone: StepPlan | None = None,
        executor: Executor | None = None,
    ) -> None:
        """`alone` is the job's plan, if it runs only one at a time. A GPU is checked here."""
        self._job, self.callbacks, self.stop = job, list(callbacks), threading.Event()
        self._models = [job.models.of(name, node) for name, node in job.nodes]
        job.describe()
        splits, batches, augmentation = job.splits, job.batches, job.settings.augmentation
        options = {"compiles": any(map(job.compiles, self._models)), "verify": job.settings.verify}
        with self._switches():
            executor = executor or executor_for(job.device, batches.precision, alone.slots if alone else (), **options)
        asked = job.settings.kernels, job.settings.verify, job.settings.deterministic
        self.pool = SlotPool(executor, batches, KernelChoice(executor, batches, *asked, job.folder, self.stop))
        images = DeviceImages(splits.train, job.device)
        self.train = Feed(splits.train, images, augmentation, batches.size)
        images = images if splits.held_out.images is splits.train.images else DeviceImages(splits.held_out, job.device)
        self.held_out = Feed(splits.held_out, images, augmentation, batches.evaluation_size)
        self._helper = ThreadPoolExecutor(1, "ktg-helper")

    def emit(self, event: object) -> None:
        for callback in self.callbacks:
            callback(event)

    def background(self, work: Callable[..., T], *args: Any) -> Future[T]:
        """For files and studies, which must not hold up the thread that feeds the device."""
        return self._helper.submit(work, *args)

    def limit(self, parallel: int | None, nodes: int) -> Limit:
        """How many graphs of this many nodes to run at once."""
        batches = self.pool.batches
        a_value = batches.precision.itemsize * (batches.size * 2 + batches.evaluation_size // 4)
        largest = max(
            m.traits.values * a_value + 20 * sum(p.numel() for p in m.template.parameters()) for m in self._models
        )
        fitting = free_memory(self._job.device) // (2 * nodes * largest)  # half: the pool also holds idle slots
        return Limit(parallel or max(1, min(fitting, self.pool.executor.most_lanes(nodes))), self.pool.shrink)

    def _switches(self) -> Any:
        return switches_for(self._job.device, self._job.batches.precision, self._job.settings.deterministic)

    @contextmanager
    def running(self, keep_slots: bool = False) -> Iterator[None]:
        """Signals and PyTorch's global switches belong to the job while it runs."""
        self.stop.clear()
        with self._switches(), stopping_on_signals(self.stop), ExitStack() as stack:
            if self.pool.executor.compiles:
                stack.enter_context(interruptible(self.stop))
            if not keep_slots:
                stack.callback(self.pool.shrink)
            yield
