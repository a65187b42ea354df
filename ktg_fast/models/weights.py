"""Weight files. Nothing here unpickles code, and a file fits a model wholly or not at all."""

import json
import logging
import os
import re
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError, first_line
from ..files import FORMAT, check_format, write_file
from .pickles import read_pickled

log = logging.getLogger(__name__)
State = dict[str, Tensor]
_CHECKSUM = "ktg_fast_crc32"
_DEEPEST_PREFIX = 8
_RESPELLINGS = (
    (re.compile(r"(?<![^.])(?:module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."), ""),
    # torchvision's published ViTs and DenseNets predate their layers' present names.
    (re.compile(r"\.mlp\.linear_1\."), ".mlp.0."),
    (re.compile(r"\.mlp\.linear_2\."), ".mlp.3."),
    (re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)"), r"\1\2"),
)


def _checksum(tensors: Mapping[str, Tensor], metadata: str) -> str:
    total = zlib.crc32(metadata.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    # safetensors refuses strided and shared tensors. Other readers expect its own key `format` to say "pt".
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    text = json.dumps({"format": FORMAT, **metadata})
    header = {"format": "pt", "ktg_fast": text, _CHECKSUM: _checksum(plain, text)}
    write_file(path, safetensors.torch.save(plain, header))


class DamagedFile(InputError):
    """A tensor file is cut off, has changed, or is not one."""


def read_tensors(path: Path) -> tuple[State, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        text = header.get("ktg_fast", f'{{"format": {FORMAT}}}')
        metadata = json.loads(text)
    except (safetensors.SafetensorError, json.JSONDecodeError, OSError) as error:
        raise DamagedFile(f"{path}: is not a whole safetensors file ({first_line(error)})") from error
    if _CHECKSUM in header and header[_CHECKSUM] != _checksum(tensors, text):
        raise DamagedFile(f"{path}: is damaged (its content does not match {_CHECKSUM} in its metadata)")
    check_format(metadata.pop("format", None) if isinstance(metadata, dict) else None, path)
    return tensors, metadata


def read_weights(path: Path) -> tuple[State, dict[str, Any]]:
    """A state dict from a safetensors or torch.save file, and our metadata on it if we wrote it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        raise InputError(f"{path}: no such weights file, or not readable; paths are relative to the graph file")
    with path.open("rb") as file:  # a link, as in Hugging Face's cache, can lead to a name with no suffix
        has_json_header = file.read(9)[8:] == b"{"
    if has_json_header or path.suffix.lower() == ".safetensors":
        return read_tensors(path)
    return read_pickled(path), {}


def _respelled(key: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        key = pattern.sub(replacement, key)
    return key


class _Reading:
    """The file's tensors under one prefix, taken for the model's."""

    def __init__(self, prefix: str, part: State, wanted: Mapping[str, Tensor], names: Mapping[str, str]) -> None:
        self.prefix, self.size, self.state = prefix, len(part), State()
        self.unused, self.misshapen = list[str](), list[str]()
        for key in sorted(part, key=lambda key: key not in wanted):
            name = key if key in wanted else names.get(_respelled(key))
            if name is None or name in self.state:
                self.unused.append(f"the model has no {key}")
                continue
            self.state[name] = part[key]
            if (shape := part[key].shape) != wanted[name].shape:
                self.misshapen.append(f"{key} is {list(shape)}, and the model's is {list(wanted[name].shape)}")

    def faults(self, wanted: Mapping[str, Tensor]) -> list[str]:
        """What keeps it from filling the model, once tied weights and batch counts, which files omit, are added."""

        def place(key: str) -> object:
            tensor = wanted[key]
            return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.data_ptr() else key

        tied = {place(key): value for key, value in self.state.items()}
        for key in wanted.keys() - self.state.keys():
            if place(key) in tied or key.endswith("num_batches_tracked"):
                self.state[key] = tied.get(place(key), wanted[key])
        return [f"it lacks {key}" for key in wanted if key not in self.state] + self.misshapen


def _readings(state: State, wanted: Mapping[str, Tensor]) -> list[_Reading]:
    """One for the whole file and one for each prefix that holds a name of the model's, the closest first."""
    parts: dict[str, State] = defaultdict(dict, {"": {}})
    for key, value in state.items():
        for depth in range(min(key.count("."), _DEEPEST_PREFIX) + 1):
            rest = key.split(".", depth)[-1]
            parts[key.removesuffix(rest)][rest] = value
    names = {_respelled(key): key for key in wanted}
    readings = (_Reading(prefix, part, wanted, names) for prefix, part in parts.items())
    return sorted((r for r in readings if r.state or not r.prefix), key=lambda r: (-len(r.state), len(r.unused)))


def _some(keys: Iterable[str]) -> str:
    listed = [key[:80] for key in keys]
    return ", ".join(listed[:3]) + (f", … ({len(listed)} in all)" if len(listed) > 3 else "")


def fitted(state: State, wanted: Mapping[str, Tensor], place: object) -> State:
    """`state` under the names in `wanted`. It may lie under a wrapper's names, if they can be read in only one way."""
    readings = _readings(state, wanted)
    filling = [reading for reading in readings if not reading.faults(wanted)]
    best = min(filling, key=lambda reading: len(reading.unused), default=readings[0])
    for other in filling:
        if other is not best and not all(torch.equal(other.state[key], best.state[key]) for key in wanted):
            raise InputError(
                f'{place}: holds two sets of weights that fit the model, under "{best.prefix}" and "{other.prefix}"; '
                "save the state_dict() of the one that you mean"
            )
    faults = best.faults(wanted) + best.unused
    faults += [f"{key} holds NaN" for key, value in best.state.items() if value.isnan().any()]
    if faults:
        more = f", and {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise InputError(
            f"{place}: does not fit the model: {faults[0]}{more}. The file has {_some(state)}; the model has "
            f"{_some(wanted)}. Check the model and the class count"
        )
    if best.size < len(state):
        left = _some(key for key in state if not key.startswith(best.prefix))
        log.info('%s: using the weights under "%s", and not %s', place, best.prefix, left)
    result = OrderedDict((key, best.state[key].to(value.dtype)) for key, value in wanted.items())
    result._metadata = getattr(wanted, "_metadata", None)  # type: ignore[attr-defined]  # the layers' versions
    return result
