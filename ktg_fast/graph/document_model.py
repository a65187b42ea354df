"""The base of every typed file form, with errors that name the place and the mend."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from ..errors import InputError, unknown
from ..files import FORMAT, PathLike, check_format, write_file
from .documents import read_document, to_yaml, with_relative_paths

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is immutable; build another with from_dict")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return FrozenDict, (dict(self),)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _split(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _lists_fractions(kind: Any, listed: bool = False) -> bool:
    listed |= get_origin(kind) is tuple
    return listed if kind is float else any(_lists_fractions(inner, listed) for inner in get_args(kind))


def _refuse_decimal_commas(key: object, value: object) -> None:
    """2,5 may be one number. 1,2,4 and 0.5,1 cannot, but 0,5,1,5 and 0,001,1 may be two."""
    for inner in value.items() if isinstance(value, Mapping) else ():
        _refuse_decimal_commas(*inner)
    text = value if isinstance(value, str) else ""
    for run in re.findall(r"(?<!\d)\d+(?:,\d+)+", "" if "." in text else text):
        numbers = [float(part) for part in run.split(",")]
        in_order = numbers in (sorted(numbers), sorted(numbers, reverse=True))
        if len(numbers) == 2 or not in_order or re.search(r",0\d", run) or ", " in text:
            first, second = (part[:20] for part in run.split(",")[:2])
            raise ValueError(
                f'{key}: "{text[:60]}" may hold a decimal comma; '
                f"write {first}.{second} for one number, or [{first}, {second}] for two"
            )


AnyCase = BeforeValidator(_lower)
Listed = BeforeValidator(_split)  # a list, one value, or "a,b"
Frozen = AfterValidator(FrozenDict)
Text = Annotated[str, AfterValidator(str.strip)]


class DocumentModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, cls):
            return data
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(data, Mapping):
            raise ValueError(f"expected keys such as {{{keys[0]}: …}}, not {_brief(data)}")
        for key in data:
            if key not in keys:
                raise ValueError(unknown("key", key, keys))
        for key in cls._lists_of_fractions():
            _refuse_decimal_commas(key, data.get(key))
        return data

    @classmethod
    @functools.cache
    def _lists_of_fractions(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items() if _lists_fractions(field.annotation)]

    @classmethod
    def from_dict(cls, data: Any, *, folder: PathLike = ".", place: object = None, to_show: bool = False) -> Self:
        """Check `data`. Paths in it are relative to `folder`, and errors begin with `place`.

        A graph that is only `to_show` may have gates that this process has not registered.
        """
        place = place or cls.__name__.lower()
        if isinstance(data, Mapping) and "format" in data:
            data = dict(data)
            version = str(data.pop("format"))[:9]
            check_format(int(version) if version.isdecimal() else None, place)
        try:
            return cls.model_validate(data, context={"folder": Path(folder), "to_show": to_show})
        except ValidationError as error:
            raise InputError(f"{place}: {_explain(error.errors()[0], data)}") from None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        file = Path(path)
        if (document := read_document(file)) is None:
            raise InputError(f"{file}: is empty")
        return cls.from_dict(document, folder=file.parent, place=file)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def in_full(self) -> dict[str, Any]:
        """With every default written out, so that two spellings of one thing compare equal."""
        return self.model_dump(mode="json", by_alias=True)

    def to_yaml(self) -> str:
        return to_yaml(self.to_dict())

    def save(self, path: PathLike) -> None:
        file = Path(path)
        document = {"format": FORMAT, **with_relative_paths(self.to_dict(), file.parent)}
        is_json = file.suffix.lower() == ".json"
        write_file(file, json.dumps(document, indent=1, ensure_ascii=False) if is_json else to_yaml(document))


def _brief(value: object) -> str:
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "nothing" if value is None else f'"{str(value)[:60]}"'


def _explain(error: ErrorDetails, data: Any) -> str:
    """Turn pydantic's ("edges", 2, "gate") into `edge 3 (a → b): gate: …`."""
    places: list[str] = []
    for key in error["loc"]:
        if isinstance(data, Mapping) and (key in data or str(key) in map(str, data)):
            data = data.get(key)
        elif error["type"] == "missing" and key == error["loc"][-1]:
            data = None
        elif isinstance(data, list | tuple) and isinstance(key, int) and key < len(data):
            data = data[key]
        else:
            continue  # pydantic's own label for a branch of a union or a mapping's key
        if places and places[-1] == "edges" and isinstance(key, int):
            ends = f" ({data.get('from', '?')} → {data.get('to', '?')})" if isinstance(data, Mapping) else ""
            places[-1] = f"edge {key + 1}{ends[:200]}"
        elif places and places[-1] in ("nodes", "stages"):
            places[-1] = f'{places[-1][:-1]} "{str(key)[:100]}"'
        else:
            places.append(f"item {key + 1}" if isinstance(key, int) else key)
    context = error.get("ctx", {})
    if error["type"] == "value_error":
        problem = str(context["error"])
    elif error["type"] == "literal_error":
        problem = unknown("choice", error["input"], re.findall(r"'([^']*)'", context["expected"]))
    elif error["type"] == "missing":
        problem = "is missing; add it"
    else:
        message = error["msg"].removeprefix("Input ").replace("tuple", "list").replace("dictionary", "mapping")
        problem = f"{message.partition(', unable')[0].partition(' after validation')[0]}, not {_brief(error['input'])}"
    return ": ".join([*places, problem])
