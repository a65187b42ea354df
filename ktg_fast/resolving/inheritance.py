"""A job that starts from another's folder takes on its data, and the settings that were asked for there."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data import Data, DataLike, open_data
from ..data.sources import DATA_SETS
from ..errors import InputError
from ..jobs import JOB, read_job
from .settings import SettingsLike


def stored_job(folder: Path | None) -> dict[str, Any] | None:
    return read_job(folder) if folder is not None and (folder / JOB).is_file() else None


def split_as_format_1(job: Mapping[str, Any]) -> bool:
    """Whether the job held images out by their position, which any job that builds on it must then do too."""
    return job["format"] == 1 or bool(job.get("by_position"))


def data_places(data: Data, folder: Path) -> dict[str, Any]:
    """For a job's record. The second place still holds after the data and the job have moved together."""
    on_disk = Path(data.name).is_absolute()
    return {"data": data.name, "relative_data": os.path.relpath(data.name, folder.resolve()) if on_disk else None}


def data_of(folder: Path) -> Data:
    job = read_job(folder)
    places = [job["data"], *([folder.resolve() / job["relative_data"]] if job.get("relative_data") else [])]
    found = next((place for place in places if place in DATA_SETS or Path(place).exists()), None)
    if found is None:
        raise InputError(f"{folder}: its data, {job['data']}, cannot be found from here; give it as --data")
    return open_data(found).as_format_1() if split_as_format_1(job) else open_data(found)


def inherited(origin: Path | None, data: DataLike | None, settings: SettingsLike) -> tuple[DataLike, SettingsLike]:
    """`data` and `settings`, where they are given. What was only derived from a recipe or the data is derived anew."""
    if origin is None or (job := stored_job(origin)) is None:
        return "digits" if data is None else data, settings
    if settings is None:
        began = job["identity"].get("settings", {})
        asked: dict[str, Any] = ({"recipe": began["recipe"]} if "recipe" in began else {}) | job["asked"]
        _, height, width = job["shape"]
        if data is None and height == width:  # it may have followed a model that is not here
            asked["image_size"] = height
        settings = asked
    return data_of(origin) if data is None else data, settings
