"""Opens an image file whose pixels are whole, though Pillow refuses its metadata or misses its ending."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_PNG_START = b"\x89PNG\r\n\x1a\n"
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"IDAT")
_COLOUR_TYPE_AT = 25
_TRANSPARENT_COLOUR_BYTES = {0: 2, 2: 6}  # for grey and for RGB
_START_OF_SCAN, _EXIF_SEGMENT = 0xDA, 0xE1
# These are the application segments and comments, but for JFIF's and Adobe's, which say how colours are stored.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_TIFF_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TIFF_TEXT_TYPES = (2, 7)  # ASCII, and bytes with no stated meaning
_TIFF_JPEG_TABLES = 347

Load = Callable[[bytes], Any]


def load_repaired(encoded: bytes, load: Load) -> Any:
    """`load` decodes a file. Returns None if no repair helps, as when some of the pixels are missing."""
    with suppress(OSError, ValueError, SyntaxError, IndexError, struct.error):
        if encoded.startswith(_PNG_START):
            return _load_png(encoded, load)
        if encoded.startswith(_JPEG_START):
            return _load_jpeg(encoded, load)
        if encoded[:4] + encoded[8:12] == b"RIFFWEBP":
            return _load_webp(encoded, load)
        if encoded[:4] in _TIFF_BYTE_ORDERS:
            return _load_tiff(encoded, load)
    return None


def _load_png(encoded: bytes, load: Load) -> Any:
    """It adds no ending: Pillow needs none, and would take it for pixels if the file is cut."""
    file, exif = io.BytesIO(), b""
    for name, chunk in _png_chunks(encoded):
        if name in _PNG_PIXELS or (name == b"tRNS" and _is_transparency(chunk, encoded)):
            file.write(chunk)
        elif name == b"eXIf":
            exif = chunk[8:-4]
    image = load(_PNG_START + file.getvalue())
    image.info["exif"] = exif
    return image


def _is_transparency(chunk: bytes, encoded: bytes) -> bool:
    size, checksum = len(chunk) - 12, int.from_bytes(chunk[-4:])
    return size >= _TRANSPARENT_COLOUR_BYTES.get(encoded[_COLOUR_TYPE_AT], 0) and zlib.crc32(chunk[4:-4]) == checksum


def _png_chunks(encoded: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = len(_PNG_START)
    while start + 8 <= len(encoded):
        size, name = struct.unpack_from(">I4s", encoded, start)
        if name == b"IEND":
            return
        yield name, encoded[start : start + size + 12]
        start += size + 12


def _load_jpeg(encoded: bytes, load: Load) -> Any:
    file, exif, start = io.BytesIO(), b"", len(_JPEG_START)
    while True:
        prefix, marker, size = struct.unpack_from(">BBH", encoded, start)
        if prefix != 0xFF or marker in (0xFF, _START_OF_SCAN):
            break
        segment = encoded[start : start + size + 2]
        if marker not in _JPEG_METADATA:
            file.write(segment)
        elif marker == _EXIF_SEGMENT and segment.startswith(b"Exif\0\0", 4):
            exif = segment[4:]
        start += len(segment)
    bare = _JPEG_START + file.getvalue() + encoded[start:]
    try:
        image = load(bare)
    except OSError:
        # Given an ending, libjpeg makes up what a cut file lacks. Two fillers then give two different pictures.
        image, other = (load(bare + filler * 64 + _JPEG_END) for filler in (b"\x00", b"\xb6"))
        if image.tobytes() != other.tobytes() or not _has_all_scans(encoded[start:], len(image.getbands())):
            return None
    image.info["exif"] = exif
    return image


def _has_all_scans(scans: bytes, channels: int) -> bool:
    """A progressive file that is cut between two scans is a blurred picture. Each channel has 64 coefficients."""
    finished = 0
    for header in re.finditer(rb"\xff\xda\x00.([\x01-\x04])", scans, re.DOTALL):
        count = header[1][0]
        first, last, bits = struct.unpack_from("BBB", scans, header.end() + 2 * count)
        if bits & 0x0F == 0:  # this scan has their lowest bit
            finished += count * (last - first + 1)
    return finished >= 64 * channels


def _load_webp(encoded: bytes, load: Load) -> Any:
    """libwebp refuses a file that is shorter than its header says, even if only metadata is missing."""
    end = 12
    while end + 8 <= len(encoded):
        (size,) = struct.unpack_from("<I", encoded, end + 4)
        if end + 8 + size > len(encoded):
            break
        end += 8 + size + size % 2
    return load(b"RIFF" + struct.pack("<I", end - 8) + encoded[8:end].ljust(end - 8, b"\0"))


def _load_tiff(encoded: bytes, load: Load) -> Any:
    """Pillow reads no tag after one whose text lies outside the file. A count of 0 makes it pass over that tag."""
    order, file = _TIFF_BYTE_ORDERS[encoded[:4]], bytearray(encoded)
    (start,) = struct.unpack_from(f"{order}I", file, 4)
    (tags,) = struct.unpack_from(f"{order}H", file, start)
    for entry in range(start + 2, start + 2 + 12 * tags, 12):
        tag, kind, size, place = struct.unpack_from(f"{order}HHII", file, entry)
        if kind in _TIFF_TEXT_TYPES and tag != _TIFF_JPEG_TABLES and size > 4 and place + size > len(file):
            struct.pack_into(f"{order}I", file, entry + 4, 0)
    return load(bytes(file))
