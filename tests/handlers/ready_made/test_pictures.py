"""A picture whose pixels can be read is decoded, whatever else is odd about its file."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.tiny_models import encode, picture
from v2serve.envelopes import InvalidRequest
from v2serve.handlers.ready_made.pictures import decode_image, has_more_frames

IMAGE = picture(60, 40, 0)
PNG, JPEG, WEBP = encode(IMAGE), encode(IMAGE, "JPEG"), encode(IMAGE, "WEBP", lossless=True)
PROGRESSIVE, GIF = encode(IMAGE, "JPEG", progressive=True), encode(IMAGE, "GIF")


def decoded(file, max_pixels=10_000):
    return np.asarray(decode_image(file, max_pixels, "it"))


def by_pillow(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def exif(*tags):
    """Each tag is its number, its type, its count and four bytes of value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def with_segment(marker, data, file=JPEG):
    return file[:2] + struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data + file[2:]


def with_chunk(name, data, at=33, checksum=None):
    checksum = zlib.crc32(name + data) if checksum is None else checksum
    return PNG[:at] + struct.pack(">I4s", len(data), name) + data + struct.pack(">I", checksum) + PNG[at:]


def with_lost_description():
    file = encode(IMAGE, "TIFF", description="a picture")
    at = file.index(struct.pack("<HHI", 270, 2, 10)) + 8
    return file[:at] + struct.pack("<I", len(file)) + file[at + 4 :]


SIDEWAYS = (0x0112, 3, 1, b"\6\0\0\0")
HUGE = b"note\0\0" + zlib.compress(bytes(5 << 20))
ODD = {
    "EXIF that is not TIFF": (with_segment(0xE1, b"Exif\0\0nonsense"), JPEG),
    "EXIF that is cut": (with_segment(0xE1, exif(SIDEWAYS)[:12]), JPEG),
    "an orientation of 9": (with_segment(0xE1, exif((0x0112, 3, 1, b"\x09"))), JPEG),
    "an orientation in words": (with_segment(0xE1, exif((0x0112, 2, 3, b"up"))), JPEG),
    "a short ICC profile": (with_segment(0xE2, b"ICC_PROFILE\0"), JPEG),
    "a broken list of previews": (with_segment(0xE2, b"MPF\0II*\0\xff"), JPEG),
    "a JPEG with no ending": (JPEG[:-2], JPEG),
    "a progressive JPEG with no ending": (PROGRESSIVE[:-2], PROGRESSIVE),
    "a video after the JPEG": (JPEG + b"ftypmp42" * 99, JPEG),
    "megabytes of text": (with_chunk(b"zTXt", HUGE), PNG),
    "megabytes of text at the end": (with_chunk(b"zTXt", HUGE, at=-12), PNG),
    "a huge ICC profile": (with_chunk(b"iCCP", HUGE), PNG),
    "a wrong checksum": (with_chunk(b"tEXt", b"a\0b", checksum=1), PNG),
    "a short resolution": (with_chunk(b"pHYs", b"\1"), PNG),
    "a PNG's broken EXIF": (with_chunk(b"eXIf", b"nonsense"), PNG),
    "a short transparent colour": (with_chunk(b"tRNS", b"\1"), PNG),
    "a PNG with no ending": (PNG[:-12], PNG),
    "a PNG that is cut in its text": (with_chunk(b"tEXt", b"a\0" + b"b" * 99, at=-12)[:-50], PNG),
    "a WebP's broken EXIF": (encode(IMAGE, "WEBP", lossless=True, exif=b"nonsense"), WEBP),
    "a WebP that is cut in its XMP": (encode(IMAGE, "WEBP", lossless=True, xmp=b"x" * 99)[:-50], WEBP),
    "a TIFF whose description is lost": (with_lost_description(), PNG),
    "a GIF with no ending": (GIF[:-1], GIF),
    "half a header after the GIF": (GIF[:-1] + b",\0\0", GIF),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_metadata_changes_no_pixel(name):
    odd, clean = ODD[name]
    np.testing.assert_array_equal(decoded(odd), by_pillow(clean))
    assert not has_more_frames(decode_image(odd, 10_000, "it"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_applied_once(kind):
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[0x0112] = orientation
        file = encode(IMAGE, kind, exif=tags)
        np.testing.assert_array_equal(decoded(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_the_orientation_counts_beside_odd_metadata():
    resolution_in_words = (0x011A, 2, 3, b"72")
    turned = with_segment(0xE1, exif(SIDEWAYS, resolution_in_words))
    for file in (turned, with_segment(0xE2, b"ICC_PROFILE\0", turned), turned[:-2]):
        np.testing.assert_array_equal(decoded(file), np.rot90(by_pillow(JPEG), -1))
    cut = with_chunk(b"eXIf", exif(SIDEWAYS)[6:])
    cut = cut[:33] + with_chunk(b"zTXt", HUGE)[33 : -len(PNG) + 33] + cut[33:]
    np.testing.assert_array_equal(decoded(cut), np.rot90(by_pillow(PNG), -1))


@pytest.mark.parametrize("kind", ["AVIF", "JPEG2000", "PPM", "QOI", "PCX", "SGI", "TGA", "ICO"])
def test_rarer_formats(kind):
    file = encode(IMAGE, kind)
    np.testing.assert_array_equal(decoded(file), by_pillow(file))
    with pytest.raises(InvalidRequest, match="limit of 100 pixels"):
        decoded(file, max_pixels=100)


def test_a_phones_heic_is_read_upright_or_its_extra_is_named(monkeypatch):
    pillow_heif, tags, file = pytest.importorskip("pillow_heif"), Image.Exif(), io.BytesIO()
    tags[0x0112] = 6
    pillow_heif.from_pillow(IMAGE).save(file, quality=-1, chroma=444, matrix_coefficients=0, exif=tags.tobytes())
    heic = file.getvalue()
    np.testing.assert_array_equal(decoded(heic), np.rot90(by_pillow(PNG), -1))
    for damaged, most, words in [(heic, 100, "limit of 100 pixels"), (heic[:-500], 10_000, "damaged")]:
        with pytest.raises(InvalidRequest, match=words):
            decoded(damaged, most)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InvalidRequest, match=r"pip install '.\[heic\]'"):
        decoded(heic)


@pytest.mark.parametrize("file", [PNG, JPEG, PROGRESSIVE, WEBP, GIF], ids=["png", "jpeg", "progressive", "webp", "gif"])
def test_missing_pixels_are_never_made_up(file):
    whole = by_pillow(file)
    for size in range(0, len(file), 7):
        try:
            pixels = decoded(file[:size])
        except InvalidRequest:
            continue
        np.testing.assert_array_equal(pixels, whole, err_msg=f"cut to {size} of {len(file)} bytes")
