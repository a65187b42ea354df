"""What a network's step launches, moves and holds, on the fused kernels and on the stock operators."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ktg_fast.kernels import convolution, update
from tests.cuda_stand_in import count
from tests.fusing import executor_on, slot_of

SHAPE, CLASSES, NORMALIZE = (64, 3, 32, 32), 100, ((0.5,), (0.25,))


def size_of(values):
    """A tensor that a launch is given twice counts once."""
    return sum({x.data_ptr(): x.nbytes for x in tree_leaves(values) if isinstance(x, torch.Tensor)}.values())


class Traffic(TorchDispatchMode):
    """Each operator reads its arguments once and writes its results once."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and "empty" not in func.name():
            self.bytes += size_of(args) + (0 if func is torch.ops.aten.copy_.default else size_of(result))
        return result

    def launch(self, kernel, programs, *arguments, **options):
        self.bytes += size_of(arguments)


def bytes_a_step(slot):
    for _ in range(2):  # the first also builds the workspace
        with (
            Traffic() as traffic,
            patch.object(convolution, "launch", traffic.launch),
            patch.object(update, "launch", traffic.launch),
        ):
            slot.forward(slot.inputs, 0)
            slot.backward(0.1)
    # The update's arguments are in its table, and it writes the weights and momenta back, as PyTorch's does.
    in_table = size_of(slot.optimizer._update.tensors) if slot.spec.tiling else 0
    return traffic.bytes + in_table + 2 * size_of(slot.optimizer.parameters)


def network_counts(model, tiling):
    """The kernels are those of the replayed graphs."""

    def build(captures):
        return slot_of(model, tiling, SHAPE, torch.bfloat16, "cuda", captures, classes=CLASSES, normalize=NORMALIZE)

    def reserved():
        executor_on("cuda").release_memory()
        return torch.cuda.memory_reserved()

    def kernels(*replays):
        before = count("kernels"), count("syncs")
        for replay in replays:
            replay(0)
        return count("kernels") - before[0], count("syncs") - before[1]

    moved, before = bytes_a_step(build(False)), reserved()
    slot = build(True)
    (step, syncs), (evaluation, more) = kernels(slot._forward, slot._backward), kernels(slot._evaluate)
    held = reserved() - before
    return {"step": step, "evaluation": evaluation, "syncs": syncs + more, "moved": moved, "held": held}
