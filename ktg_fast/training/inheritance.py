"""A job that starts from another's folder takes on its data, and the settings that were asked for there."""

import os
from pathlib import Path
from typing import Any

from ..data import DataLike
from ..graph.lookup import GraphLike, is_preset
from ..jobs import JOB, read_job
from .settings import SettingsLike


def inherited(origin: GraphLike, data: DataLike | None, settings: SettingsLike) -> tuple[DataLike, SettingsLike]:
    """`data` and `settings`, where they are given. What was only derived from a recipe or the data is derived anew."""
    if not isinstance(origin, str | os.PathLike) or is_preset(origin) or not Path(origin, JOB).exists():
        return "digits" if data is None else data, settings
    job = read_job(Path(origin))
    if settings is None:
        asked: dict[str, Any] = dict(job["asked"])
        _, height, width = job["shape"]
        if data is None and height == width:  # it may have followed a model that is not here
            asked["image_size"] = height
        settings = asked
    return job["data"] if data is None else data, settings
