"""An executor that gives a CPU the two things that make a GPU hard: replay without Python, and unordered streams.

Work runs at once, under a dispatch mode that sees every operator. A capture is a tape of those operators. Each
stream has a vector clock, and an access that no wait orders after a conflicting one is a race.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ktg_fast.seeding import seeded


class Race(AssertionError):
    pass


class HostRead(AssertionError):
    pass


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def written_by(func, args, kwargs):
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in func.name() and "backward" not in func.name() and given.get("training"):
        names += ["running_mean", "running_var"]  # its schema hides these
    return tensors_in([given.get(name) for name in names])


class Clock:
    def __init__(self, executor):
        self.executor, self.times = executor, {self: 1}

    def merge(self, times):
        """Unless the test has removed the line that asks for this wait."""
        frame = sys._getframe(2)
        site = f"{frame.f_code.co_filename.rpartition('ktg_fast/')[2]}:{frame.f_lineno}"
        if self is not self.executor.caller:
            self.executor.waits.add(site)
        if site != self.executor.without:
            self.times |= {clock: max(time, self.times.get(clock, 0)) for clock, time in times.items()}

    def mark(self):
        times = dict(self.times)
        self.times[self] += 1
        return times


class Event:
    def __init__(self, executor, times):
        self.executor, self.times = executor, times

    def done(self):
        return True

    def result(self):
        self.executor.caller.merge(self.times)


class Stream(Clock):
    def run(self, name, work, *args):
        self.executor.ranges.add(name)
        with self.executor.on(self):
            work(*args)

    def record(self):
        return Event(self.executor, self.mark())

    def wait(self, event):
        self.merge(event.times)

    def follow_caller(self):
        self.merge(self.executor.caller.mark())

    def close(self):
        pass


class Replaying(TorchDispatchMode):
    captures, compiles, device, seeded = True, True, torch.device("cpu"), staticmethod(seeded)

    def __init__(self, without=None, loss_backend="auto", may_read=False):
        super().__init__()
        self.without, self.loss_backend, self.may_read = without, loss_backend, may_read
        self.caller = self.current = Clock(self)
        self.waits, self.ranges, self.compiled, self.captured = set(), set(), [], 0
        self._tape, self._storages = None, {}

    def stream(self, for_lane=False):
        return Stream(self)

    def most_lanes(self, nodes):
        return 2

    def release_memory(self):
        pass

    def compile(self, blocks):
        self.compiled += blocks

    @contextmanager
    def on(self, clock):
        before, self.current = self.current, clock
        try:
            yield
        finally:
            self.current = before

    def capture(self, passes):
        stream = Stream(self)
        stream.times |= self.caller.mark()  # as on CUDA, the whole device is synchronised before and after
        tapes = []
        with self.on(stream), seeded(0):
            for work in passes:
                work()
            for work in passes:
                self._tape = []
                work()
                tapes.append(self._tape)
                self._tape = None
        self.caller.times[stream] = stream.mark()[stream]
        self.captured += 1
        return [partial(self._replay, tape) for tape in tapes]

    @torch.no_grad()
    def _replay(self, tape, seed):
        with nullcontext() if seed is None else seeded(seed):
            for func, args, kwargs, outputs in tape:
                for recorded, fresh in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                    if recorded.data_ptr() != fresh.data_ptr():
                        recorded.copy_(fresh)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, strict = kwargs or {}, self._tape is not None or not self.may_read
        if torch.Tag.data_dependent_output in func.tags and isinstance(self.current, Stream) and strict:
            raise HostRead(f"{func} would make the host wait for the device")
        result = func(*args, **kwargs)
        uploads = func is torch.ops.aten.lift_fresh.default  # from_numpy, which on a GPU is followed by a copy
        if (func.is_view and not uploads) or func.namespace == "profiler":
            return result
        if self._tape is not None:
            frozen = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            self._tape.append((func, *frozen, [output.detach() for output in tensors_in(result)]))
        for tensor in tensors_in((args, kwargs)):
            self._access(func, tensor, write=False)
        for tensor in (*written_by(func, args, kwargs), *tensors_in(result)):
            self._access(func, tensor, write=True)
        return result

    def _access(self, func, tensor, write):
        storage, clock = tensor.untyped_storage(), self.current
        if not storage.nbytes():
            return
        # Holding the storage keeps its address from being used again.
        _, writer, readers = self._storages.setdefault(storage.data_ptr(), (storage, {}, {}))
        for other, time in (*writer.items(), *(readers.items() if write else ())):
            if clock.times.get(other, 0) < time:
                raise Race(
                    f"{func} {'writes' if write else 'reads'} a tensor {list(tensor.shape)} that another stream may use"
                )
        if write:
            writer.clear()
            readers.clear()
        (writer if write else readers)[clock] = clock.times[clock]
