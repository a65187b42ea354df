"""Weight files. Nothing here unpickles code, and a file fits a model wholly or not at all."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError, first_line
from ..files import FORMAT, check_format, write_file

State = dict[str, Tensor]
_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    # safetensors refuses strided and shared tensors. Other readers expect its own key `format` to say "pt".
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    metadata = {"format": "pt", "ktg_fast": json.dumps({"format": FORMAT, **notes})}
    write_file(path, safetensors.torch.save(plain, metadata))


def _notes(file: Any, path: Path) -> dict[str, Any]:
    notes = json.loads((file.metadata() or {}).get("ktg_fast", f'{{"format": {FORMAT}}}'))
    check_format(notes.pop("format", None) if isinstance(notes, dict) else None, path)
    return notes


class DamagedFile(InputError):
    """A tensor file is cut off or is not one."""


def read_tensors(path: Path) -> tuple[State, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = _notes(file, path)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, OSError) as error:
        raise DamagedFile(f"{path}: is not a whole safetensors file ({first_line(error)})") from error


def read_weights(path: Path) -> tuple[State, dict[str, Any]]:
    """A state dict from a safetensors or torch.save file, and our notes on it if we wrote it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        raise InputError(f"{path}: no such weights file, or not readable; paths are relative to the graph file")
    with path.open("rb") as file:  # a link, as in Hugging Face's cache, can lead to a name with no suffix
        has_json_header = file.read(9)[8:] == b"{"
    if has_json_header or path.suffix.lower() == ".safetensors":
        return read_tensors(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, EOFError, OSError, LookupError) as error:
        raise InputError(
            f"{path}: is damaged, or holds more than tensors and would run code; save the model's state_dict() alone"
        ) from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _NESTS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()
    ):
        raise InputError(f"{path}: is not a state dict; save the model's state_dict()")
    return dict(state), {}


def fitted(state: State, wanted: Mapping[str, Tensor], place: object) -> State:
    """`state` under the names in `wanted`, without the prefixes that DataParallel and torch.compile add."""
    state = {key.replace("._orig_mod.", "."): value for key, value in state.items()}
    while state and not set(state) <= set(wanted) and all(map(_WRAPPERS.match, state)):
        state = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    state = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")} | state
    faults = [f"it lacks {key}" for key in wanted if key not in state]
    for key, value in state.items():
        if key not in wanted:
            faults.append(f"the model has no {key}")
        elif value.shape != wanted[key].shape:
            faults.append(f"{key} is {list(value.shape)}, and the model's is {list(wanted[key].shape)}")
        elif value.isnan().any():
            faults.append(f"{key} holds NaN")
    if faults:
        more = f", and {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise InputError(f"{place}: does not fit the model: {faults[0]}{more}. Check the model and the class count")
    return {key: state[key].to(value.dtype) for key, value in wanted.items()}
