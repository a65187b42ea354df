"""Decoding picture files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError, first_line

MAX_PIXELS = 150_000_000
SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF"]  # and so never one that runs a program

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: is past the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path}: is not a readable picture ({first_line(error)}); replace or remove it") from error


def fitted_picture(picture: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resize until the picture just covers (height, width), and keep the centre."""
    return np.asarray(
        picture if picture.size == size[::-1] else ImageOps.fit(picture, size[::-1], Image.Resampling.BILINEAR)
    )


def picture_pixels(picture: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    """uint8 [height, width, channels], upright, with transparent parts shown on white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode[0] in "IF":  # deep grey, which convert() would clip
        values = np.asarray(picture)
        if picture.mode == "F" or values.min() < 0 or not (values.max() == 0 or 4095 < values.max() <= 65535):
            raise InputError(
                f"its values run from {values.min():g} to {values.max():g}, on no known scale; save it with 8 bits"
            )
        picture = Image.fromarray((values >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return fitted_picture(picture.convert("L" if channels == 1 else "RGB"), size).reshape(*size, -1)


def read_picture(path: Path, size: tuple[int, int], channels: int) -> np.ndarray:
    with opened(path) as picture:
        picture.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes at a fraction of its size
        return picture_pixels(picture, size, channels)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "__pycache__", "@eadir", "$recycle.bin")


def pictures_under(folder: Path) -> list[Path]:
    found: list[Path] = []
    for entry in sorted(folder.iterdir()):
        if is_hidden(entry.name):
            continue
        if entry.suffix.lower() in SUFFIXES and not entry.is_dir():
            found.append(entry)
        elif entry.suffix.lower() in (".heic", ".heif"):
            raise InputError(f"{entry}: HEIC pictures cannot be read; convert them to JPEG")
        elif entry.is_dir() and not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
            found += pictures_under(entry)
    return found
