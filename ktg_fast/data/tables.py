"""Reading a CSV, TSV or JSON Lines file as columns of text, and finding its labels."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

from ..errors import InputError, first_line
from .names import composed

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
MAX_TABLE_BYTES = 1 << 30
ONE_HOT = "one-hot"
LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "labelname", "classes", "category", "target"),
    *("classid", "labelid", "categoryid", "breed", "species", "diagnosis", "dx"),
)
_MISSING = ("nan", "n/a", "#n/a", "null", "-")

Columns = dict[str, list[str]]


def plain_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = composed("" if value is None else str(value)).replace("\xa0", " ").strip().strip("\u200b\ufeff")
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def read_rows(path: Path) -> list[list[str]]:
    """Rows of one width, without blank ones or a title. The first may be a header."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_TABLE_BYTES >> 30} GiB")
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            records = [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
            header = list(dict.fromkeys(key for record in records for key in record))
            raw = [header, *([record.get(key) for key in header] for record in records)]
        else:
            lines = text.split("\n", 200)[:200]
            delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
            raw = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
    except UnicodeError as error:
        raise InputError(f"{path}: is not UTF-8; save it as UTF-8") from error
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path}: cannot be read as a table ({first_line(error)})") from error
    rows = [cells for row in raw if any(cells := [_cell(value) for value in row])]
    filled = [sum(map(bool, row)) for row in rows]
    usual = Counter(filled).most_common(1)[0][0] if rows else 0
    rows = rows[next((n for n, count in enumerate(filled) if count >= min(usual, 2)), 0) :]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _one_hot(path: Path, columns: Columns, ids: list[str]) -> list[str] | None:
    ticked = {"1": True, "true": True, "0": False, "false": False, "": False}
    flags = {name: cells for name, cells in columns.items() if all(cell.lower() in ticked for cell in cells)}
    if len(flags) < 2:
        return None
    rows = [[name for name, cells in flags.items() if ticked[cells[n].lower()]] for n in range(len(ids))]
    for picture, names in zip(ids, rows, strict=True):
        if len(names) > 1:
            raise InputError(f'{path}: {picture} is both "{names[0]}" and "{names[1]}"; give each picture one class')
    return ["".join(names) for names in rows]


def labels_in(path: Path, columns: Columns, ids: list[str]) -> tuple[str, list[str]] | None:
    """The label column's plain header, and each row's label or "". `columns` has neither the ids nor the split."""
    named = [header for known in LABEL_HEADERS for header in columns if plain_header(header) == known]
    for other in named[1:]:
        first, second = columns[named[0]], columns[other]
        same = len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
        if not same and (plain_header(named[0]) != "label" or plain_header(other) == "label"):
            raise InputError(f'{path}: both "{named[0]}" and "{other}" could be the class; call one of them "label"')
    if not named and (hot := _one_hot(path, columns, ids)):
        return ONE_HOT, hot
    if not named and len(columns) == 1:  # unless it hardly repeats, as captions and scores do
        named = [header for header, cells in columns.items() if len(set(cells)) <= max(2, len(cells) * 0.75)]
    if not named:
        return None
    labels = ["" if cell.lower() in _MISSING or cell == "-1" else cell for cell in columns[named[0]]]
    if set(columns[named[0]]) == {"-1", "1"}:
        labels = columns[named[0]]
    spellings: dict[str, str] = {}
    for label, picture in dict(zip(labels, ids, strict=True)).items():
        if re.fullmatch(r"-?\d*[.,]\d+|[\[{].*[\]}]|\d+([ ,;|]+\d+)+|.*[\0-\x1f].*", label, re.DOTALL):
            raise InputError(f"{path}: the label {label[:40]!r} of {picture} is not one class; give a name or a number")
        if len(label) > 1 and (other := spellings.setdefault(" ".join(label.casefold().split()), label)) != label:
            raise InputError(f'{path}: has both "{other}" and "{label}" as labels; spell each class in one way')
    return plain_header(named[0]), labels
