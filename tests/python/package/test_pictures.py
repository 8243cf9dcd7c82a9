"""PNG and JPEG files as cameras and editors save them, against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from tiny_flux import photograph

import packdot as pd

PHOTO = photograph(37, 22)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(file):
    return Image.open(io.BytesIO(file))


def raw_png(width, height, depth, colours, rows, interlaced=0):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    head = struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("PNG", mode, {}) for mode in ("RGB", "L", "1", "P")],
        *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
    ],
)
def test_opaque_pictures(kind, mode, options, tmp_path):
    file = file_of(PHOTO.convert(mode), kind, **options)
    (tmp_path / "misnamed.gif").write_bytes(file)
    expected = opened(file).convert("RGB")
    np.testing.assert_allclose(pd.read_picture(tmp_path / "misnamed.gif"), expected, atol=1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_white_shows_through(mode):
    image = PHOTO.copy()
    image.putalpha(PHOTO.getchannel("G"))
    file = file_of(image.convert(mode))
    white = Image.new("RGBA", image.size, "white")
    expected = Image.alpha_composite(white, opened(file).convert("RGBA")).convert("RGB")
    np.testing.assert_allclose(pd.read_picture(file), expected, atol=1)


def test_16_bits_and_interlacing():
    levels = np.asarray(PHOTO)
    wide = (levels.astype(np.uint16) * 257).astype(">u2")
    colour = raw_png(*PHOTO.size, 16, 2, [row.tobytes() for row in wide])
    np.testing.assert_array_equal(pd.read_picture(colour), levels)
    grey = raw_png(*PHOTO.size, 16, 0, [row[:, 0].tobytes() for row in wide])
    np.testing.assert_array_equal(pd.read_picture(grey), levels[..., [0, 0, 0]])
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    passes = [levels[y::down, x::across] for y, x, down, across in [*adam7, (1, 0, 2, 1)]]
    interlaced = raw_png(*PHOTO.size, 8, 2, [row.tobytes() for each in passes for row in each], 1)
    np.testing.assert_array_equal(pd.read_picture(interlaced), levels)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_every_orientation(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = file_of(PHOTO, kind, exif=exif)
        expected = ImageOps.exif_transpose(opened(file))
        np.testing.assert_allclose(pd.read_picture(file), expected, atol=1, err_msg=orientation)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_colour_profile_is_applied(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the names of two primaries swapped, the file's red is sRGB's blue.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    plain = pd.read_picture(file_of(PHOTO, kind))
    for profile, expected in [(srgb, plain), (swapped, plain[..., ::-1]), (srgb[:200], plain)]:
        ours = pd.read_picture(file_of(PHOTO, kind, icc_profile=profile))
        np.testing.assert_allclose(ours, expected, atol=1)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (file_of(PHOTO)[:-8], "ends too soon"),
        (file_of(PHOTO)[:33] + b"\x7f\0\0\0eXIf", "a chunk is longer than the rest"),
        (file_of(PHOTO, "JPEG")[:-100], "Premature end"),
        (file_of(PHOTO, "WEBP"), "WebP, not PNG or JPEG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"", "not PNG or JPEG"),
        (raw_png(8193, 8192, 8, 2, []), "8192x8192, not 8193x8192"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_whole_is_refused(file, message):
    with pytest.raises(pd.Error, match=message):
        pd.read_picture(file)
