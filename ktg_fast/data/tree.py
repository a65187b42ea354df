"""The one walk over a data folder, which finds every picture in it."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..errors import InputError
from ..jobs import JOB, RESULT
from .dataset import printable

# Pictures that cannot be read are still pictures, to be refused by name.
FOREIGN_SUFFIXES = {
    *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".dcm", ".exr", ".hdr", ".tga", ".pcx", ".psd", ".qoi", ".svg"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
SUFFIXES = FOREIGN_SUFFIXES | {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
}
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}|P[1-6]\s+(#[^\n]*\n)*\d+\s+\d+\s"
    rb"|....ftyp(avi[fs]|hei[cx]|m[is]f1)|\0\0\0\x0c(jP  |JXL )|.{128}DICM",
    re.DOTALL,
)
_SYSTEM = ("__macosx", "__pycache__", "@eadir", "$recycle.bin")

Listing = list[tuple[Path, str]]  # a picture and its class's name


@dataclass
class Layout:
    """One reading of a folder. `splits` has training first, then any test split, then any validation split."""

    splits: dict[str, Listing]
    unused: dict[str, list[Path]] = field(default_factory=dict)  # by "place (reason)"
    mend: str = "move them out of the data folder"  # for pictures that it has no place for


@dataclass(eq=False)
class Folder:
    path: Path
    pictures: list[Path] = field(default_factory=list)  # at any depth, in order of name
    loose: list[Path] = field(default_factory=list)  # those directly inside
    files: dict[str, Path] = field(default_factory=dict)  # the other files directly inside, by lower-case name
    folders: list["Folder"] = field(default_factory=list)
    skipped: dict[Path, int] = field(default_factory=dict)  # how many pictures each hidden entry or job inside holds
    has_job: bool = False  # at any depth

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def filled(self) -> list["Folder"]:
        """The folders directly inside that hold pictures."""
        return [folder for folder in self.folders if folder.pictures]

    @cached_property
    def descendants(self) -> list["Folder"]:
        """This folder and all inside it, outermost first."""
        found = [self]
        for folder in found:
            found += folder.folders
        return found

    def child(self, name: str) -> "Folder | None":
        return next((folder for folder in self.filled if folder.name.lower() == name), None)


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _is_picture(entry: os.DirEntry[str]) -> bool:
    if _suffix(entry.name) in SUFFIXES:
        return True
    if not entry.is_file():
        if "." not in entry.name and not Path(entry).exists():
            raise InputError(printable(f"{entry.path}: is a link that leads nowhere; mend or remove it"))
        return False
    with Path(entry).open("rb") as file:
        return bool(_SIGNATURE.match(file.read(256)))


def _count_skipped(path: Path) -> int:
    names = (name for _, _, files in os.walk(path) for name in files) if path.is_dir() else [path.name]
    return sum(_suffix(name) in SUFFIXES and not name.startswith("._") for name in names)


def walk(root: Path) -> Folder:
    seen: dict[Path, Path] = {}

    def visit(path: Path, chain: tuple[Path, ...]) -> Folder:
        """`chain` has the real path of each folder from the root down to this one."""
        if (earlier := seen.setdefault(chain[-1], path)) != path:
            raise InputError(
                printable(f"{earlier} and {path} are one folder, so its pictures would count twice; remove the link")
            )
        folder = Folder(path)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            inner = path / entry.name
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM:
                folder.skipped[inner] = _count_skipped(inner)
            elif not (inner.is_dir() if entry.is_symlink() else entry.is_dir()):
                if _is_picture(entry):
                    folder.pictures.append(inner)
                    folder.loose.append(inner)
                else:
                    folder.files[entry.name.lower()] = inner
            elif (inner / JOB).exists() and any((inner / name).exists() for name in (RESULT, "settings.yaml")):
                folder.skipped[inner], folder.has_job = _count_skipped(inner), True
            else:
                real = inner.resolve() if entry.is_symlink() else chain[-1] / entry.name
                if not (entry.is_symlink() and any(above.is_relative_to(real) for above in chain)):  # not a loop
                    folder.folders.append(child := visit(inner, (*chain, real)))
                    folder.pictures += child.pictures
                    folder.has_job |= child.has_job
        folder.has_job |= JOB in folder.files
        return folder

    try:
        return visit(root, (root.resolve(),))
    except OSError as error:
        raise InputError(printable(f"{error.filename or root}: cannot be read ({error.strerror})")) from error
