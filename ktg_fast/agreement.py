"""Comparing what a fast path computes with its reference."""

from typing import Any

import torch

from .errors import KtgError


class Disagreement(KtgError):
    """Two ways of computing one thing give different numbers."""


def relative_error(found: Any, expected: Any) -> float:
    found, expected = (torch.as_tensor(values).detach().cpu().double() for values in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp_min(1e-12))


def require_close(name: str, found: Any, expected: Any, tolerance: float) -> None:
    if not (error := relative_error(found, expected)) <= tolerance:
        raise Disagreement(f"{name}: {error:.1e} away from the reference, and {tolerance:.0e} is allowed")
