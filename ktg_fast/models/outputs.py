"""What a model may return."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError


class Outputs(NamedTuple):
    """Return this from a model that has an auxiliary head or an attention map of its own."""

    logits: Tensor  # [B, C]
    aux: Tensor | None = None  # [B, C]
    attention: Tensor | None = None  # [B, H, W]


def as_outputs(result: Any) -> Outputs:
    """Accept logits, `Outputs`, an object with `.logits`, or a named tuple with auxiliary heads."""
    if isinstance(result, Outputs):
        return result
    if isinstance(result, Tensor):
        return Outputs(result)
    if isinstance(result, tuple) and hasattr(result, "_fields") and isinstance(result[0], Tensor):
        # GoogLeNet and Inception name their auxiliary heads. Several count as one, by their mean.
        named = zip(result._fields, result, strict=True)
        heads = [head for name, head in named if name.startswith("aux") and head is not None]
        return Outputs(result[0], torch.stack(heads).mean(0) if heads else None)
    if isinstance(getattr(result, "logits", None), Tensor):
        return Outputs(result.logits)
    raise InputError(f"returns a {type(result).__name__}; return logits [B, C], or ktg_fast.Outputs(logits, aux)")
