"""CUDA streams and CUDA graphs."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn

from ..hardware import uses_triton
from ..kernels.launching import no_collection
from ..seeding import seeded as seeded_on_host
from .executor import Event, Replay, Work, run_marked

STREAMS = 32  # PyTorch's pool for one priority, and the most that CUDA runs at once
_MOST_LANES = 8
_WARM_UPS = 3


class CudaEvent(torch.cuda.Event):
    done, result = torch.cuda.Event.query, torch.cuda.Event.synchronize


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        self.raw, self.holders = torch.cuda.Stream(device), 0

    def run(self, name: str, work: Callable[..., None], *args: Any) -> None:
        with self.raw:  # a tenth of the cost of torch.cuda.stream()
            run_marked(name, work, *args)

    def record(self) -> Event:
        event = CudaEvent()
        event.record(self.raw)
        return event

    def wait(self, event: Any) -> None:
        event.wait(self.raw)

    def follow_caller(self) -> None:
        self.raw.wait_stream(torch.cuda.current_stream(self.raw.device))

    def close(self) -> None:
        self.holders -= 1


@functools.cache
def _streams(device: torch.device) -> list[CudaStream]:
    """One set for the process, because PyTorch hands the same 32 to everyone who asks."""
    streams = [CudaStream(device) for _ in range(STREAMS)]
    assert len({stream.raw.cuda_stream for stream in streams}) == STREAMS, "PyTorch's stream pool shrank"
    return streams


class CudaExecutor:
    """The switches are for fallbacks and benchmarks, which take one thing away at a time."""

    def __init__(
        self,
        device: torch.device,
        *,
        captures: bool = True,
        compiles: bool = True,
        overlap: bool = True,
        loss_backend: str = "auto",
    ) -> None:
        self.device, self.captures, self.loss_backend = device, captures, loss_backend
        self.compiles = compiles and captures and uses_triton(device)
        self._streams = _streams(device)[: STREAMS if overlap else 1]
        self._generator = torch.cuda.default_generators[device.index]
        self._uncaptured_state = self._generator.clone_state()

    def stream(self, for_lane: bool = False) -> CudaStream:
        stream = min(self._streams, key=lambda stream: stream.holders)
        stream.holders += 1
        return stream

    def most_lanes(self, nodes: int) -> int:
        return min(_MOST_LANES, max(1, STREAMS // (nodes + 1)))

    def release_memory(self) -> None:
        gc.collect()  # a slot's passes refer to it
        torch.cuda.empty_cache()

    @contextmanager
    def seeded(self, seed: int, state: torch.Generator | None = None) -> Iterator[None]:
        before, state = self._generator.graphsafe_get_state(), state or self._uncaptured_state
        self._generator.graphsafe_set_state(state.manual_seed(seed))
        try:
            with seeded_on_host(seed):
                yield
        finally:
            self._generator.graphsafe_set_state(before)

    def compile(self, blocks: Sequence[nn.Module]) -> None:
        """Blocks of one class and shape share their compiled code, which fuses BatchNorm, ReLU and the residual add."""
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, 256)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 4096)
        for block in blocks:
            block.compile(dynamic=False)

    def capture(self, passes: Sequence[Work]) -> list[Replay]:
        """The graphs own their memory, cuBLAS workspace and random state, so any stream can replay them."""
        state = self._generator.clone_state()
        with torch.cuda.device(self.device), self.seeded(0, state), closing(self.stream()) as stream:
            warm_up(passes, stream.raw)
            graphs = capture(passes, stream.raw)

        def replay(graph: torch.cuda.CUDAGraph, seed: int | None) -> None:
            if seed is not None:  # a graph reads the state that was the default while it was captured
                state.manual_seed(seed)
            graph.replay()

        return [functools.partial(replay, graph) for graph in graphs]


def warm_up(passes: Sequence[Work], stream: torch.cuda.Stream) -> None:
    torch.cuda.synchronize()  # cuDNN is about to time its choices
    try:
        with stream:
            for work in list(passes) * _WARM_UPS:
                work()
    finally:
        torch.cuda.synchronize()


def capture(passes: Sequence[Work], stream: torch.cuda.Stream) -> list[torch.cuda.CUDAGraph]:
    """A graph for each of `passes`, in one memory pool."""
    graphs, pool = [torch.cuda.CUDAGraph() for _ in passes], torch.cuda.graph_pool_handle()
    # A failed capture does not put the caller's stream back.
    with torch.cuda.stream(stream), _undisturbed(), _own_workspaces(), torch.compiler.set_stance("fail_on_recompile"):
        for graph, work in zip(graphs, passes, strict=True):
            # thread_local: the threads that prefetch and save may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
    return graphs


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make cuBLAS allocate its workspace inside the graphs' pool, and then forget it.

    Otherwise all graphs of a stream share one, which torch 2.14 frees when any of them is destroyed.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Destroying any graph breaks a capture. So does cuDNN's timing its plans again, when a workspace does not fit."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with no_collection():
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
