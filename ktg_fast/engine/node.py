"""What a lane needs of a node."""

from typing import Protocol

from torch import Tensor


class NodeRunner(Protocol):
    """Its buffers are fixed, and named as in the step plan. A lane calls each method on the node's stream."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]  # of the loss, for each output. A frozen node has none.

    def forward(self, images: Tensor, seed: int) -> None:
        """Fill `outputs`."""

    def backward(self, lr: float) -> None:
        """Take an optimizer step from `gradients`."""

    def evaluate(self, images: Tensor, out: Tensor) -> None:
        """Write the first samples' logits to `out`."""
