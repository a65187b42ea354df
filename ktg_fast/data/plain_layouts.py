"""Ordinary layouts: a folder for each class or a table of labels, with or without a folder for each split."""

import itertools
import re
from collections import Counter, defaultdict
from pathlib import Path

from ..errors import InputError
from .names import ROLES, TRAIN, UNLABELLED, composed, is_container, only_names_a_split, rank, role_of
from .table_labels import TableLabels, folder_role, table_labels
from .tables import LABEL_HEADERS
from .tree import Folder, Layout, Listing

_ARRANGE = "arrange it as train/CLASS and test/CLASS, or as CLASS/pictures"
_ADD_TABLE = 'or add a table with "file_name" and "label" columns'
_DERIVED = ("masks", "segmentations", "annotations", "labels", "thumbnails", "extra", "sample", "samples")


def _has_classes(folder: Folder) -> bool:
    named = [inner for inner in folder.filled if not role_of(inner.name) and not is_container(inner.name)]
    return len(named) > 1 or any(_has_classes(f) for f in folder.filled if role_of(f.name) in (None, TRAIN))


def _is_wrapper(folder: Folder) -> bool:
    """An archive's own folder, or a name repeated as in seg_train/seg_train. An empty folder beside it is a class."""
    empty = [f for f in folder.folders if not (f.pictures or f.has_job or any(d.files for d in f.descendants))]
    return len(folder.filled) == 1 and bool(folder.filled[0].filled) and not empty


def _check_are_classes(folder: Folder, has_tables: bool) -> None:
    """Of a folder with no training split, whose folders could be splits, copies or wrappers instead."""
    names = [inner.name for inner in folder.filled]
    lower, roles = {name.lower() for name in names}, [role_of(name) for name in names]
    splits = [name for name in names if only_names_a_split(name) and role_of(name) != TRAIN and name.lower() != "valid"]
    if {"train", "test"} < lower and len(splits) == 1 and not has_tables and not lower & set(_DERIVED):
        splits = []  # next to "bus", both are classes
    if all(roles) and len(set(roles)) > 1:
        splits = names
    if splits and TRAIN not in roles and any(inner.filled for inner in folder.filled if inner.name in splits):
        raise InputError(f"{folder.path}: has a {splits[0]} folder but no train folder; add one")
    _check_level(folder)
    containers = [name for name in names if is_container(name)]
    plain = [n for n in names if not (n in containers or n.lower() in _DERIVED or only_names_a_split(n))]
    if splits or (containers and not plain):
        raise InputError(
            f'{folder.path}: "{(splits or containers)[0]}" does not look like a class, and nothing labels its '
            f"pictures; rename it if it is one, or {_ARRANGE}, {_ADD_TABLE}"
        )


def _check_level(folder: Folder) -> None:
    pairs: Counter[tuple[str, str]] = Counter()
    for inner in folder.filled:
        inside = [f.name for f in inner.filled]
        pairs.update(itertools.pairwise(inside))
        nested = len(inside) > 1 and (is_container(inner.name) or any(map(only_names_a_split, inside)))
        if nested or any(f.filled and role_of(f.name) == TRAIN for f in inner.filled):
            raise _unclear(folder, f"{inner.name} holds {' and '.join(inside[:2])}")
    common = set.intersection(*({f.name for f in inner.filled} for inner in folder.filled))
    shared = sorted(common) if len(common) > 1 else next((pair for pair, count in pairs.items() if count > 1), None)
    if shared and len(folder.filled) > 1:
        raise _unclear(folder, f"several folders hold {' and '.join(shared[:2])}")


def _unclear(folder: Folder, why: str) -> InputError:
    return InputError(f"{folder.path}: {why}, so it is unclear which level names the classes; {_ARRANGE}")


def _by_class(folder: Folder, tables: TableLabels, training: bool) -> Listing:
    if training and len(folder.folders) < 2:
        raise InputError(
            f"{folder.path}: has fewer than two classes; give each class a folder named after it, {_ADD_TABLE}"
        )
    names = {inner.name for inner in folder.filled}
    trusted = {table.path for table in tables.tables if table.header in LABEL_HEADERS}
    for inner in folder.folders:
        if training and not inner.pictures and not inner.has_job:
            raise InputError(f'{inner.path}: class "{inner.name}" has no pictures; add some, or remove the folder')
        if others := sorted({f.name for f in inner.filled} & names - {inner.name}):
            raise _unclear(folder, f"{others[0]} is both beside {inner.name} and inside it")
        said = {tables.labels[path]: path for path in inner.pictures if tables.sources.get(path) in trusted}
        if len(said) > 1 or (said.keys() & names) - {inner.name}:
            label = next(label for label in reversed(said) if label != inner.name)
            raise InputError(
                f'{tables.sources[said[label]]}: labels {said[label].name} "{label}", against its folder {inner.name}; '
                "remove the table to use the folders, or move the pictures into one folder to use the table"
            )
    return [(path, inner.name) for inner in folder.filled for path in inner.pictures]


def _held_out(folder: Folder, classes: set[str], tables: TableLabels) -> Listing:
    """Empty if its pictures have no labels."""
    while _is_wrapper(folder) and composed(folder.filled[0].name) not in classes:
        folder = folder.filled[0]
    names = [composed(inner.name) for inner in folder.filled]
    if any(n in classes or not (role_of(n) or is_container(n) or n.lower() == "unknown") for n in names):
        return _by_class(folder, tables, training=False)
    for path, fault in tables.faults.items():
        if role_of(path.stem) == role_of(folder.name) or path.is_relative_to(folder.path):
            raise fault
    return [(path, tables.labels[path]) for path in folder.pictures if path in tables.labels]


def _from_folders(root: Folder, tables: TableLabels) -> Layout:
    while _is_wrapper(root) and not only_names_a_split(root.filled[0].name):
        root = root.filled[0]
    mend = "move each into its class's folder, or out of the data folder"
    # A class can be called "train", next to "car" and "bus". A split holds folders.
    trains = [folder for folder in root.filled if role_of(folder.name) == TRAIN and folder.filled]
    if len(trains) > 1:
        raise InputError(
            f"{root.path}: both {trains[0].name} and {trains[1].name} look like the training split; keep one"
        )
    if not trains:
        if len(root.filled) > 1 or any(inner.filled for inner in root.filled):
            _check_are_classes(root, bool(tables.tables or tables.faults))
        return Layout({TRAIN: _by_class(root, tables, training=True)}, mend=mend)
    train = trains[0]
    while _is_wrapper(train):
        train = train.filled[0]
    if train.filled and all(is_container(inner.name) for inner in train.filled):
        _check_are_classes(train, has_tables=False)
    layout = Layout({trains[0].name: _by_class(train, tables, training=True)}, mend=mend)
    classes = {composed(inner.name) for inner in train.filled}
    others = [folder for folder in root.filled if role_of(folder.name) not in (None, TRAIN)]
    for folder in sorted(others, key=lambda folder: rank(folder.name)):
        if role_of(folder.name) != UNLABELLED and (listing := _held_out(folder, classes, tables)):
            layout.splits[folder.name] = listing
        else:
            layout.unused[f"{folder.name} (no labels)"] = folder.pictures
    return layout


def _from_tables(root: Folder, tables: TableLabels) -> Layout:
    classes = set(tables.labels.values())
    labelled: dict[str, Listing] = defaultdict(list)
    unlabelled: dict[str, list[Path]] = defaultdict(list)
    for path in root.pictures:
        role = folder_role(root, path) or TRAIN
        in_class_folder = role != TRAIN and composed(path.parent.name) in classes
        role = tables.roles.get(path, TRAIN) if role == TRAIN else role
        if role != UNLABELLED and (label := tables.labels.get(path) or (in_class_folder and path.parent.name)):
            labelled[role].append((path, label))
        else:
            unlabelled[role].append(path)
    source = next(iter(tables.sources.values())).name
    if TRAIN not in labelled:
        raise InputError(f"{root.path}: {source} labels no training pictures; add a table that does")
    layout = Layout({role: labelled[role] for role in ROLES if role in labelled})
    layout.mend = f"give each a label in {source}, or move it out of the data folder"
    for role, paths in unlabelled.items():
        for path in paths if role not in labelled else ():  # a split has labels throughout, or none
            layout.unused.setdefault(f"{path.parent.relative_to(root.path)} (no labels)", []).append(path)
    return layout


def plain_layout(root: Folder) -> Layout:
    tables = table_labels(root)
    if not _has_classes(root):
        tables.check()
        if any(label != composed(path.parent.name) for path, label in tables.labels.items()):
            return _from_tables(root, tables)
        if tables.tables and not tables.labels:
            raise InputError(
                f'{tables.tables[0].path}: names the pictures, but no column is plainly their class; call it "label"'
            )
    return _from_folders(root, tables)


def known_to_format_1(name: str, listing: Listing) -> bool:
    """Whether format 1 took this folder for the test split: it knew fewer names, and no tables."""
    known = {"test", "testing", "val", "valid", "validation", "eval"} & set(re.split(r"[-_ .]", name.lower()))
    return bool(known) and listing[0][1] in listing[0][0].parts[:-1]
