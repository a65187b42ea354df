"""The papers' recipes."""

from typing import Any

SMALL = 64  # pictures up to this side are padded and cropped, as CIFAR's are
RECIPES: dict[str, dict[str, Any]] = {
    "accv": {"epochs": 200, "milestones": [60, 120, 180], "batch_size": 64, "nesterov": True, "weight_decay": 5e-4},
    "eccv": {"epochs": 300, "milestones": [150, 225], "batch_size": 16, "nesterov": False, "weight_decay": 1e-4},
}
FOR_SMALL_PICTURES: dict[str, dict[str, Any]] = {"eccv": {"batch_size": 128, "padding": "zeros", "normalize": True}}


def scaled(milestones: list[int], epochs: int, to: int) -> list[int]:
    """Rounded up."""
    return [-(-milestone * to // epochs) for milestone in milestones]
