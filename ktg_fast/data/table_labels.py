"""What the tables in a folder say about its pictures: a class, a split, or both."""

import itertools
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from .dataset import printable
from .names import TRAIN, UNLABELLED, composed, role_of
from .tables import LABEL_HEADERS, ONE_HOT, TABLE_SUFFIXES, labels_in, plain_header, read_rows
from .tree import SUFFIXES, Folder

log = logging.getLogger(__name__)
_ID_HEADER = re.compile(r"(image|img|picture|photo|file)s?(id|name|path|file|filename)?|id(code)?|f?name|path")
_SPLIT_HEADERS = ("split", "set", "subset", "dataset", "usage", "partition", "phase")


def folder_role(root: Folder, picture: Path) -> str | None:
    return next(filter(None, map(role_of, picture.parts[len(root.path.parts) : -1])), None)


def _loosely(name: str) -> str:
    """Without what spreadsheets and converters change: the suffix, the case and leading zeros."""
    stem, dot, suffix = name.casefold().rpartition(".")
    stem = stem if dot + suffix in SUFFIXES else name.casefold()
    return stem.lstrip("0") or "0" if stem.isdecimal() else stem


class _Index:
    """The pictures under a folder, by each ending of their paths."""

    def __init__(self, folder: Folder) -> None:
        self.depth = len(folder.path.parts)
        self.folders = {composed(inner.name).casefold() for inner in folder.descendants[1:] if inner.pictures}
        self.endings: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in folder.pictures:
            parts = self._parts("/".join(path.parts[self.depth :]))
            for start in range(len(parts)):
                self.endings[parts[start:]].append(path)

    @staticmethod
    def _parts(text: str) -> tuple[str, ...]:
        *folders, name = composed(text).replace("\\", "/").split("/")
        return *(part.casefold() for part in folders if part not in ("", ".", "..")), _loosely(name)

    def find(self, cell: str) -> list[Path]:
        parts = self._parts(cell)
        for start in range(len(parts)):
            found = self.endings.get(parts[start:], [])
            if start and (parts[start - 1] in self.folders or role_of(parts[start - 1])):
                # Folders that lie above this one may be dropped, but test/1.png is never train/1.png.
                found = [path for path in found if len(path.parts) - self.depth == len(parts) - start]
            if found:
                return found
        return []


@dataclass
class _Table:
    path: Path
    header: str | None  # of its labels
    rows: list[tuple[Path, str, str | None]]  # a picture, its label or "", and its split
    missing: list[str]  # ids that name no picture


def _id_column(path: Path, rows: list[list[str]], index: _Index) -> int | None:
    """Row numbers and labels can look like ids, so a suffix or a header counts for more than matches do."""
    scores = {}
    for number, cells in enumerate(zip(*rows, strict=True)):
        sample = set(cells[:: max(1, len(cells) // 500)])
        if found := [cell for cell in sample if cell and index.find(cell)]:
            header = plain_header(cells[0])
            suffixed, known = Path(found[0]).suffix.lower() in SUFFIXES, bool(_ID_HEADER.fullmatch(header))
            if header and header not in LABEL_HEADERS:
                scores[number] = suffixed, known, known and header != "id", len(found)
    best = [number for number, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and any(index.find(row[best[0]]) != index.find(row[best[1]]) for row in rows[1:]):
        first, second = (rows[0][number] for number in best[:2])
        raise InputError(f'{path}: both "{first}" and "{second}" could name the pictures; call one of them "file_name"')
    return best[0] if best else None


def _narrowed(found: list[Path], cell: str) -> list[Path]:
    name = cell.replace("\\", "/").rpartition("/")[2]
    return found if len(found) < 2 else [p for p in found if name in (composed(p.name), composed(p.stem))] or found


def _read(path: Path, root: Folder, index: _Index) -> _Table | None:
    rows = read_rows(path)
    headers = (n for n, row in enumerate(rows[:3]) if any(_ID_HEADER.fullmatch(plain_header(cell)) for cell in row))
    if (start := next(headers, 0)) and not any(index.find(cell) for row in rows[:start] for cell in row if cell):
        rows = rows[start:]  # under a row that groups the columns
    if (column := _id_column(path, rows, index)) is None:
        return None
    headed = _ID_HEADER.fullmatch(plain_header(rows[0][column])) or not index.find(rows[0][column])
    header = rows.pop(0) if headed else [""] * len(rows[0])
    matches = [index.find(row[column]) if row[column] else [] for row in rows]
    missing = [row[column] for row, found in zip(rows, matches, strict=True) if not found]  # or a total, or units
    rows, matches = list(itertools.compress(rows, matches)), list(filter(None, matches))
    ids = [row[column] for row in rows]
    columns = {}
    for number, name in enumerate(header):
        cells = [row[number] for row in rows]
        counter = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells) > 2
        if number != column and any(cells) and (plain_header(name) in LABEL_HEADERS or not counter):
            columns[name if name and name not in columns else f"{name or number + 1} "] = cells
    named = role_of(path.stem)
    roles = [named] * len(rows)
    for name in [name for name in columns if plain_header(name) in _SPLIT_HEADERS]:
        cells = columns.pop(name)
        if any(map(role_of, cells)):
            if (odd := next((cell for cell in cells if not role_of(cell)), None)) is not None:
                raise InputError(f'{path}: "{odd}" under "{name}" is no split; write train, val or test')
            roles = [role_of(cell) for cell in cells]
    if "submi" in path.stem.lower() or named == UNLABELLED:  # its labels are placeholders or guesses
        labelled, roles = None, [UNLABELLED] * len(rows)
    else:
        labelled = labels_in(path, columns, ids)
    if any(len({folder_role(root, picture) for picture in found}) > 1 for found in matches):
        # The splits number their pictures alike, so a row speaks only of its own split.
        wanted = ["test" if role == UNLABELLED else role or TRAIN for role in roles]
        matches = [
            [picture for picture in found if (folder_role(root, picture) or TRAIN) == role]
            for found, role in zip(matches, wanted, strict=True)
        ]
    table = _Table(path, labelled[0] if labelled else None, [], missing)
    for cell, found, label, role in zip(ids, matches, labelled[1] if labelled else [""] * len(ids), roles, strict=True):
        if len(found := _narrowed(found, cell)) > 1:
            raise InputError(f"{path}: {cell} could be {found[0]} or {found[1]}; write each picture's whole path")
        table.rows += [(picture, label, role) for picture in found]
        table.missing += [] if found else [cell]
    return table


@dataclass
class TableLabels:
    labels: dict[Path, str] = field(default_factory=dict)
    roles: dict[Path, str] = field(default_factory=dict)
    sources: dict[Path, Path] = field(default_factory=dict)  # the table that labels each picture
    faults: dict[Path, InputError] = field(default_factory=dict)  # by table; one that is not needed may have any
    tables: list[_Table] = field(default_factory=list)

    def check(self) -> None:
        for fault in self.faults.values():
            raise fault
        for table in self.tables:
            if table.missing and table.header:
                count, first = len(table.missing), table.missing[0]
                log.warning("%s: %d rows name no picture here, such as %r", printable(table.path), count, first)

    def add(self, table: _Table) -> None:
        self.tables.append(table)
        for picture, label, role in table.rows:
            if label:
                source = self.sources.setdefault(picture, table.path)
                if (other := self.labels.setdefault(picture, label)) != label:
                    raise InputError(
                        f'{table.path}: {picture.name} is "{label}" here, and "{other}" in {source.name}; '
                        "give each picture one class"
                    )
            # A sample submission says nothing of a picture that has a label.
            heeded = label or role != UNLABELLED or picture not in self.labels
            if role and heeded and (other := self.roles.setdefault(picture, role)) != role and label:
                raise InputError(f"{table.path}: {picture.name} is listed for both {other} and {role}; keep one")


def table_labels(root: Folder) -> TableLabels:
    result = TableLabels()
    tables: list[_Table] = []

    def visit(folder: Folder, scope: Folder, indexes: list[_Index]) -> None:
        """A table speaks of the nearest folder at or above it that holds pictures."""
        if folder.pictures:
            scope, indexes = folder, []
        for path in folder.files.values():
            if path.suffix.lower() in TABLE_SUFFIXES:
                indexes[:] = indexes or [_Index(scope)]
                try:
                    tables.extend(filter(None, [_read(path, root, indexes[0])]))
                except InputError as fault:
                    result.faults[path] = fault
        for inner in folder.folders:
            visit(inner, scope, indexes)

    visit(root, root, [])
    # A column with no usual header holds labels only if the training pictures have no better one.
    tables.sort(key=lambda t: (t.header is None, t.header not in (*LABEL_HEADERS, ONE_HOT), _held_out(root, t)))
    for table in tables:
        labels = [label for _, label, _ in table.rows]
        guessed = table.header not in (*LABEL_HEADERS, tables[0].header) and set(labels) - set(result.labels.values())
        if guessed or (_held_out(root, table) and len(labels) > 2 and len(set(labels)) == 1):  # or a placeholder
            table.header, table.rows = None, [(picture, "", role) for picture, _, role in table.rows]
        try:
            result.add(table)
        except InputError as fault:
            result.faults[table.path] = fault
    return result


def _held_out(root: Folder, table: _Table) -> bool:
    return all((role or folder_role(root, picture) or TRAIN) != TRAIN for picture, _, role in table.rows)
