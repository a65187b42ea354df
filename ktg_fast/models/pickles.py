"""The tensors of a torch.save file. Whatever was saved beside them is skipped, and none of its code is run."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, _weights_only_unpickler

from ..errors import InputError

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_DICT_LIKE = re.compile(r"(dict|cfg|config|bunch|box|munch)\w*$", re.IGNORECASE)


class _Skipped(list):
    """Stands in for any class or function that a file names."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedDict:
    """torch's safe loader sets items only on a real dict."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _named_in(path: Path) -> list[str]:
    """The classes and functions in the file."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # before torch 1.6: three pickles of header, and then the content
            file.seek(0)
            return [name for _ in range(4) for name in _weights_only_unpickler.get_globals_in_pkl(file)]
    with zipfile.ZipFile(path) as archive:  # reading checks the checksums, which torch.load does not
        for member in archive.infolist():
            with archive.open(member) as content:
                while member.CRC and content.read(1 << 24):  # they can be turned off
                    pass
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def _tensors(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and name:
        yield name, value.detach()
    elif isinstance(value, dict) and id(value) not in seen:
        seen.add(id(value))
        for key, inner in dict.items(value):
            if isinstance(key, str):
                yield from _tensors(inner, f"{name}.{key}" if name else key, seen)


def read_pickled(path: Path) -> dict[str, Tensor]:
    """The state dict under a usual key. Without one, every tensor under the dotted keys that lead to it."""
    try:
        stand_ins: Any = [(_SkippedDict if _DICT_LIKE.search(name) else _Skipped, name) for name in _named_in(path)]
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, map_location="cpu", weights_only=True)
        nests = [dict.get(content, key) for key in _NESTS] if isinstance(content, dict) else []
        state = next(filter(None, (dict(_tensors(nest, "", set())) for nest in (*nests, content))), None)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path}: is damaged, or holds more than tensors and would run code; save the model's state_dict() alone"
        ) from error
    if state is None:
        raise InputError(f"{path}: is not a state dict, and a whole model would run code; save its state_dict()")
    return state
