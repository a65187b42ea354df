"""CUDA streams and CUDA graphs."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..hardware import HAS_TRITON
from ..seeding import seeded as seeded_on_host
from .executor import Event, Seeded, Stream, Work, marked

STREAMS = 32  # PyTorch's pool for one priority, and the most that CUDA runs at once
LANES = 8
_WARM_UPS = 3


class CudaEvent:
    def __init__(self, event: torch.cuda.Event) -> None:
        self.event, self.done, self.result = event, event.query, event.synchronize


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self.raw = torch.cuda.Stream(device)

    def run(self, name: str, work: Callable[..., None], *args: Any) -> None:
        with torch.cuda.stream(self.raw), marked(name):
            work(*args)

    def record(self) -> Event:
        return CudaEvent(self.raw.record_event())

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self.raw.wait_event(event.event)

    def follow_caller(self) -> None:
        self.raw.wait_stream(torch.cuda.current_stream(self.raw.device))

    def close(self) -> None:
        """The stream belongs to PyTorch's pool, and may serve other slots too."""


class CudaExecutor:
    """The switches are for benchmarks and checks, which take one thing away at a time."""

    def __init__(
        self,
        device: torch.device,
        *,
        captures: bool = True,
        compiles: bool = True,
        overlap: bool = True,
        loss_backend: str = "auto",
    ) -> None:
        self.loss_backend = loss_backend
        self.device, self.captures, self._compiles = device, captures, compiles and HAS_TRITON
        streams = [CudaStream(device) for _ in range(STREAMS if overlap else 1)]
        assert len({stream.raw.cuda_stream for stream in streams}) == len(streams), "PyTorch's stream pool shrank"
        # Beyond these, slots share a stream and take turns on it. Each is replayed on the stream that captured it.
        self._lanes, self._slots = itertools.cycle(streams[:LANES]), itertools.cycle(streams[LANES:] or streams)

    def stream(self, for_lane: bool = False) -> Stream:
        return next(self._lanes if for_lane else self._slots)

    def randomness(self) -> Seeded:
        """A capture keeps the generator state that is the default as it begins, and each replay reads that state."""
        default = torch.cuda.default_generators[self.device.index]
        own = default.clone_state()

        @contextmanager
        def seeded(seed: int) -> Iterator[None]:
            before = default.graphsafe_get_state()
            own.manual_seed(seed)
            default.graphsafe_set_state(own)
            try:
                with seeded_on_host(seed):
                    yield
            finally:
                default.graphsafe_set_state(before)

        return seeded

    def compile(self, blocks: Sequence[nn.Module]) -> None:
        """Blocks of one class and shape share their compiled code, which fuses BatchNorm, ReLU and the residual add."""
        if self._compiles:
            config = torch._dynamo.config
            config.recompile_limit = max(config.recompile_limit, 256)
            config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4096)
            for block in blocks:
                block.compile(dynamic=False)

    def capture(self, stream: Stream, passes: Sequence[Work], seeded: Seeded) -> list[Work]:
        if not self.captures:
            return list(passes)
        assert isinstance(stream, CudaStream)
        torch.cuda.synchronize(self.device)  # cuDNN is about to time its choices
        with torch.cuda.device(self.device), seeded(0):
            with torch.cuda.stream(stream.raw):
                for work in list(passes) * _WARM_UPS:
                    work()
            graphs, pool = [torch.cuda.CUDAGraph() for _ in passes], torch.cuda.graph_pool_handle()
            with _no_collection(), _own_workspaces(self.device), torch.compiler.set_stance("fail_on_recompile"):
                for graph, work in zip(graphs, passes, strict=True):
                    # thread_local: the threads that prefetch and save may call CUDA meanwhile.
                    with torch.cuda.graph(graph, pool, stream.raw, capture_error_mode="thread_local"):
                        work()
        return [graph.replay for graph in graphs]


@contextmanager
def _own_workspaces(device: torch.device) -> Iterator[None]:
    """Make cuBLAS allocate its workspace inside the graphs' pool, and then forget it.

    Otherwise all graphs of a stream share one, which torch 2.14 frees when any of them is destroyed.
    """
    torch.cuda.synchronize(device)
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying any graph during a capture breaks the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
