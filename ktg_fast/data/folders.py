"""A folder of pictures. Each is in exactly one split or is counted as unused, or else the folder is refused."""

from collections import Counter
from pathlib import Path

from ..errors import InputError
from .cache import decoded
from .dataset import Contents, Reader, Size, Split, printable
from .layouts import PUBLISHED
from .names import composed
from .pictures import typical_side
from .plain_layouts import known_to_format_1, plain_layout
from .tree import Folder, Layout, Listing, walk


def _account(root: Folder, layout: Layout) -> None:
    """Whichever layout was recognised, it must have placed each picture that the walk found, once."""
    if len(layout.splits) > 3:
        raise InputError(
            f"{root.path}: has the splits {', '.join(layout.splits)}, and only two can be held out; merge or remove one"
        )
    if empty := [name for name, listing in layout.splits.items() if not listing]:
        raise InputError(f"{root.path}: the {empty[0]} split has no pictures")
    placed = Counter(path for listing in layout.splits.values() for path, _ in listing)
    placed.update(path for paths in layout.unused.values() for path in paths)
    found = set(root.pictures)
    for path, count in placed.items():
        if count > 1:
            raise InputError(f"{path}: is listed {count} times; list each picture once")
        if path not in found:
            raise InputError(f"{path}: is listed, but is missing; the data set is incomplete")
    if left := [path for path in root.pictures if path not in placed]:
        linked = {path.resolve() for path in placed if path.is_symlink()}  # splits may be links into one store
        left = [path.relative_to(root.path) for path in left if path.resolve() not in linked]
    if left:
        places: dict[str, list[Path]] = {}
        for path in left:
            places.setdefault(path.parts[0], []).append(path)
        named = [f"{paths[0]}" + (f" and {len(paths) - 1:,} more" if paths[1:] else "") for paths in places.values()]
        raise InputError(
            f"{root.path}: no split and class is known for {len(left):,} of its pictures "
            f"({'; '.join(named[:5])}{'; …' if named[5:] else ''}); {layout.mend}"
        )


def _layout(root: Folder) -> tuple[Layout, bool]:
    """Also whether it is a published one."""
    try:
        published = next(filter(None, (layout(root) for layout in PUBLISHED)), None)
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{root.path}: the data set is incomplete or damaged: {error}") from error
    layout = published or plain_layout(root)
    _account(root, layout)
    return layout, published is not None


def data_from_folder(path: Path) -> Contents:
    root = walk(path)
    try:
        layout, published = _layout(root)
    except InputError as error:
        raise InputError(printable(error)) from error
    (_, train), *held_out = layout.splits.items()
    classes = sorted({composed(name) for _, name in train}, key=lambda name: (len(name) * name.isdecimal(), name))
    index = {name: number for number, name in enumerate(classes)}

    def reader(which: str, listing: Listing) -> Reader:
        def read(size: Size) -> Split:
            for picture, name in listing:
                if composed(name) not in index:
                    fault = f'{picture.parent}: class "{name}" is only in the {which} split'
                    raise InputError(f"{printable(fault)}; add it to the training split")
            labels = [index[composed(name)] for _, name in listing]
            return decoded([picture for picture, _ in listing], labels, size, 3, f"{path.resolve()}:{which}")

        return read

    readers = [reader(which, listing) for which, (_, listing) in zip(("test", "validation"), held_out, strict=False)]
    unused = {f"{name} (validation)": len(listing) for name, listing in held_out[1:]}
    unused |= {place: len(paths) for place, paths in layout.unused.items()}
    if skipped := sum(count for folder in root.descendants for count in folder.skipped.values()):
        unused["hidden files and jobs' folders (skipped)"] = skipped
    side = typical_side([picture for picture, _ in train])
    former = [read for read, split in zip(readers, held_out, strict=True) if published or known_to_format_1(*split)]
    return Contents(
        str(path),
        tuple(classes),
        (side, side),
        channels=3,
        flip=True,
        photographs=True,
        read_train=reader("train", train),
        read_test=readers[0] if readers else None,
        read_validation=readers[1] if readers[1:] else None,
        unused={printable(place): count for place, count in unused.items()},
        in_format_1={"read_test": former[0] if former else None},
    )
