"""Deep, turned and damaged pictures are read rightly, or refused by name."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder

from ktg_fast import InputError, open_data
from ktg_fast.data.pictures import read_picture


def png(value, channels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 2, 2, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    pixel = [value] * channels if channels % 2 else [value] * (channels - 1) + [65535]
    rows = (b"\0" + np.array(pixel * 2, ">u2").tobytes()) * 2
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff(value, channels=1, bits=16, photometric=1, sample_format=1):
    pixels = (
        np.full(4 * channels, value, f"<u{bits // 8}").tobytes() if bits != 12 else bytes.fromhex(f"{value:03x}" * 4)
    )
    tags = {256: 2, 257: 2, 258: bits, 259: 1, 262: photometric, 273: 8, 277: channels, 278: 2, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, v) for tag, v in (tags | {339: sample_format}).items())
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + struct.pack("<H", 10) + entries + bytes(4)


DEEP = {
    **{f"16-bit PNG of {n}": (png(200 * 257, n), 200) for n in (1, 2, 3, 4)},
    **{f"12 bits in a PNG of {n}": (png(4000, n), None) for n in (1, 2, 3, 4)},
    "8 bits in a colour PNG": (png(200, 3), None),
    "colour TIFF": (tiff(200 * 257, 3, photometric=2), 200),
    "10 bits in a colour TIFF": (tiff(1000, 3, photometric=2), None),
    "WhiteIsZero": (tiff(55 * 257, photometric=0), 200),
    "12-bit TIFF": (tiff(200 * 16, bits=12), 200),
    "signed TIFF": (tiff(30000, sample_format=2), None),
    "32-bit TIFF": (tiff(30000, bits=32), None),
    "12-bit PPM": (b"P6 2 2 4095\n" + np.full(12, 3212, ">u2").tobytes(), 200),
    "12-bit PGM": (b"P5 2 2 4095\n" + np.full(4, 3212, ">u2").tobytes(), 200),
}


@pytest.mark.parametrize(("content", "grey"), DEEP.values(), ids=DEEP)
def test_a_deep_picture_is_right_or_refused(tmp_path, content, grey):
    (tmp_path / "scan").write_bytes(content)
    if grey is None:
        with pytest.raises(InputError, match=r"scan: .*save it with 8 bits"):
            read_picture(tmp_path / "scan", (2, 2), 3)
    else:
        assert (read_picture(tmp_path / "scan", (2, 2), 3) == grey).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_14_bit_camera_is_told_from_a_dark_picture(tmp_path, channels):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").write_bytes(png(16000, channels))
    with pytest.raises(InputError, match="stay under 16384"):
        open_data(tmp_path)
    (tmp_path / "b/0.png").write_bytes(png(60000, channels))
    assert open_data(tmp_path).read_train((2, 2)).images[:, 0, 0, 0].tolist() == [62, 234]
    if channels == 1:
        with pytest.raises(InputError, match="which ImageFolder clips"):
            open_data(ImageFolder(tmp_path)).read_train((2, 2))


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("odd", [(0x011A, 2, 4, b"abc\0"), (0x0131, 11, 1, b"\0\0\x80?"), (0x0213, 2, 2, b"x\0\0\0")])
def test_an_odd_tag_does_not_stop_a_photo_from_turning(tmp_path, orientation, odd):
    turned = struct.pack("<HHII", 0x0112, 3, 1, orientation)
    for name, tags in (("clean.jpg", [turned]), ("odd.jpg", [turned, struct.pack("<HHI4s", *odd)])):
        NOISE.save(
            tmp_path / name, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        )
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "clean.jpg"))
    assert np.array_equal(read_picture(tmp_path / "odd.jpg", (16, 16), 3), expected)


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "PNG", "TIFF", "GIF", "JPEG"])
@pytest.mark.filterwarnings("ignore")
def test_damage_is_named(tmp_path, kind):
    NOISE.save(saved := io.BytesIO(), kind)
    whole, refused = saved.getvalue(), 0
    for start in range(0, len(whole), len(whole) // 30):
        for content in (whole[:start], whole[:start] + bytes(40) + whole[start + 40 :]):
            (tmp_path / "caf\udce9").write_bytes(content)
            try:
                read_picture(tmp_path / "caf\udce9", (16, 16), 3)
            except InputError as error:
                refused += "caf\\xe9: " in str(error)
    assert refused > 20
