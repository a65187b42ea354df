"""The papers' recipes, and the rules of `auto`, which benchmarks/recipe_sweep.py measures."""

import math
from collections.abc import Sequence
from typing import Any

SMALL = 64  # pictures up to this side are padded and cropped, as CIFAR's are
RECIPES: dict[str, dict[str, Any]] = {
    "accv": {"epochs": 200, "milestones": [60, 120, 180], "batch_size": 64, "nesterov": True, "weight_decay": 5e-4},
    "eccv": {"epochs": 300, "milestones": [150, 225], "batch_size": 16, "nesterov": False, "weight_decay": 1e-4},
}
FOR_SMALL_PICTURES: dict[str, dict[str, Any]] = {"eccv": {"batch_size": 128, "padding": "zeros", "normalize": True}}
AUTO_EPOCHS = 200


def auto_recipe(images: int, epochs: int, batch_size: int | None = None, depth: float = math.inf) -> dict[str, Any]:
    """For this many training images, and networks of at most `depth` layers. `lr` is SGD's, from a random start."""
    passes = images * epochs
    # A short run needs steps more than it needs exact gradients.
    batch = min(images, batch_size or min(64, max(4, 2 ** round(math.log2(math.sqrt(passes) / 6)))))
    # A run of under 400 steps has no time to recover from a high rate, so it gets the rate of a batch that gives 400.
    lr = 0.1 * math.sqrt(min(batch, passes / 400, 256) / 64)
    if depth <= 4:  # it learns too slowly at such rates, and is not wrecked by higher ones
        lr = max(lr, min(0.1, 0.2 / depth))
    warmup = min(0.3 * epochs, 2000 / (images // batch))
    return {
        "epochs": epochs,
        "batch_size": batch,
        "lr": float(f"{lr:.2g}"),
        "warmup": float(f"{warmup:.2g}"),
        "schedule": "cosine",
        "nesterov": True,
        "weight_decay": 5e-4,
        "normalize": "auto",
    }


def scaled(milestones: Sequence[int], epochs: int, to: int) -> list[int]:
    """Rounded up, and then put off until each rate, the first included, has an epoch to run."""
    moved, last = {}, 1
    for milestone in sorted(set(milestones)):
        moved[milestone] = last = max(last + 1, -(-milestone * to // epochs))
    return [moved[milestone] for milestone in milestones]
