"""Decoding picture files."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from ..errors import InputError, first_line
from .dataset import bytes_key, image_key, printable
from .tree import FOREIGN_SUFFIXES, walk

MAX_PIXELS = 150_000_000
_LARGE_JPEG = 1 << 20  # pixels
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF"]  # and so never one that runs a program
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is checked instead


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in FOREIGN_SUFFIXES:
        raise InputError(printable(f"{path}: {path.suffix[1:].upper()} pictures cannot be read; convert them to JPEG"))
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError as error:
        raise InputError(f"{printable(path)}: is past the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(
            printable(f"{path}: is not a readable picture ({first_line(error)}); replace or remove it")
        ) from error


def fitted_picture(picture: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resize until the picture just covers (height, width), and keep the centre."""
    return np.asarray(
        picture if picture.size == size[::-1] else ImageOps.fit(picture, size[::-1], Image.Resampling.BILINEAR)
    )


def _bits(picture: Image.Image) -> int:
    """Of a sample in the file. Ask before the picture is loaded: Pillow keeps only the high byte of deep colour."""
    if tags := getattr(picture, "tag_v2", None):
        return int(np.max(tags.get(Tag.BitsPerSample, 1)))
    deep_png = picture.format == "PNG" and any(";16" in str(tile[3]) for tile in getattr(picture, "tile", ()))
    return 16 if deep_png or picture.mode[0] in "IF" else 8


def _eight_bits(picture: Image.Image) -> Image.Image:
    bits, tags = _bits(picture), getattr(picture, "tag_v2", {})
    if bits <= 8:
        return picture
    if picture.mode[0] not in "IF":
        if tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.Compression, 1) == 1:
            raise InputError("its 16-bit colours are stored in separate planes; save it with 8 bits")
        if np.asarray(picture)[..., :3].max() < 16:
            raise InputError("its 16-bit values stay under 4096, on no known scale; save it with 8 bits")
        return picture
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    unsigned = picture.mode != "F" and bits <= 16 and low >= 0 and np.max(tags.get(Tag.SampleFormat, 1)) == 1
    if not (unsigned and (bits < 16 or high == 0 or 4095 < high <= 65535)):
        raise InputError(f"its values run from {low:g} to {high:g}, on no known scale; save it with 8 bits")
    grey = (values >> (bits - 8)).astype(np.uint8)
    grey = 255 - grey if tags.get(Tag.PhotometricInterpretation) == 0 else grey  # WhiteIsZero
    grey[values == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def as_shown(picture: Image.Image) -> Image.Image:
    """Upright, with 8 bits, and with transparent parts on white."""
    shown = _eight_bits(picture)
    picture.load()  # which turns a TIFF, and drops its tag
    # Not ImageOps.exif_transpose, which writes the other tags again and fails on an odd one.
    if (turn := _UPRIGHT.get(picture.getexif().get(Tag.Orientation, 1))) is not None:
        shown = shown.transpose(turn)
    if shown.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    return shown


def shown_pixels(shown: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    """uint8 [height, width, channels]."""
    mode = "L" if channels == 1 else "RGB"
    return fitted_picture(shown if shown.mode == mode else shown.convert(mode), size).reshape(*size, -1)


def shown_key(shown: Image.Image) -> int:
    return image_key(shown_pixels(shown, shown.size[::-1], 1 if shown.mode == "L" else 3))


def _is_large_jpeg(picture: Image.Image) -> bool:
    return picture.format in ("JPEG", "MPO") and picture.width * picture.height > _LARGE_JPEG


def picture_key(path: Path) -> int:
    """Of its pixels. A large JPEG is never decoded in full, so its key is of its compressed pixels, without tags."""
    with opened(path) as picture:
        if _is_large_jpeg(picture):
            return bytes_key(picture.fp.read())  # type: ignore[attr-defined]  # opening stops where the scan starts
        return shown_key(as_shown(picture))


def _drafted(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    picture.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes at a fraction of its size
    return as_shown(picture)


def read_picture(path: Path, size: tuple[int, int], channels: int) -> np.ndarray:
    with opened(path) as picture:
        return shown_pixels(_drafted(picture, size), size, channels)


def read_keyed_picture(path: Path, size: tuple[int, int], channels: int) -> tuple[np.ndarray, int]:
    with opened(path) as picture:
        full, large = picture.size, _is_large_jpeg(picture)
        shown = _drafted(picture, size)
        pixels = shown_pixels(shown, size, channels)
        if picture.size == full and not large:
            return pixels, shown_key(shown)
    return pixels, picture_key(path)


def typical_side(paths: Sequence[Path]) -> int:
    """From a sample, which also shows what one picture cannot: a camera that fills only 13 or 14 of 16 bits."""
    sides, peaks = [], []
    for path in paths[:: max(1, len(paths) // 64)]:
        with opened(path) as picture:
            sides.append(min(picture.size))
            if _bits(picture) == 16:
                peaks.append(np.asarray(_eight_bits(picture).convert("RGB")).max())
    if len(peaks) == len(sides) and max(peaks) < 64:
        raise InputError(
            f"{printable(paths[0])}: this and the other 16-bit pictures stay under 16384, on no known scale; "
            "save them with 8 bits"
        )
    return statistics.median_low(sides)


def pictures_under(folder: Path) -> list[Path]:
    return walk(folder).pictures
