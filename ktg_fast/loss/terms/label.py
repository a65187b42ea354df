"""A label edge."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def label_term(heads: Sequence[Tensor], labels: Tensor, smoothing: float) -> Any:
    """For each sample, the cross-entropy of a node's logits, and of its auxiliary logits if it has any."""
    first, *others = (F.cross_entropy(z, labels, reduction="none", label_smoothing=smoothing) for z in heads)
    return sum(others, first)
