"""Inspects the bytes of sound files, where libsndfile alone would cut a whole file short or pass a damaged one."""

import re
import struct
from itertools import islice, pairwise

MAX_PARTS = 256
_FIRST_OGG_PAGE = re.compile(rb"OggS\x00\x02")
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef].", re.DOTALL)
_MPEG_1 = 3
_MPEG_1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_FRAMES_IN_A_ROW, _MAX_FALSE_FRAMES = 6, 1024
_OPEN_SIZE = b"\xff" * 4
ENDS_EARLY = "it is damaged: it ends before the length that its header gives"


class Refused(Exception):
    """A file's fault, to which the caller adds the file's name."""


def split_ogg(file: bytes) -> list[bytes]:
    if not file.startswith(b"OggS"):
        return [file]
    edges = [0, *(page.start() for page in islice(_FIRST_OGG_PAGE.finditer(file, 1), MAX_PARTS)), len(file)]
    return [file[start:end] for start, end in pairwise(edges)]


def _ends_with_whole_page(ogg: bytes) -> bool:
    """A header of 27 bytes ends with a count of sizes. Those follow it, and then as many bytes as they come to."""
    page = ogg[ogg.rfind(b"OggS\0") :]
    return len(page) >= 27 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _after_tags(file: bytes) -> int:
    start = 0
    for _ in range(MAX_PARTS):
        if not file.startswith(b"ID3", start):
            break
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(file[start + 6 : start + 10][::-1]))
    return start


def states_its_length(mp3: bytes) -> bool:
    start = _after_tags(mp3)
    return any(mark in mp3[start : start + 64] for mark in (b"Xing", b"Info"))


def _with_room_for_all_frames(mp3: bytes) -> bytes:
    """libsndfile guesses a length from the first frame's bit rate, and stops there. This states a longer one."""
    start = _after_tags(mp3)
    _, kind, rates, mode = mp3[start : start + 4]
    head = bytes([0xFF, kind | 1, 0x90 | rates & 0x0C, mode])  # no checksum, no padding, and a middling bit rate
    stereo_size, mono_size = (32, 17) if kind >> 3 & 3 == _MPEG_1 else (17, 9)
    side_information = mono_size if mode >> 6 == 3 else stereo_size
    xing = head + bytes(side_information) + b"Xing" + struct.pack(">II", 1, len(mp3))
    return b"".join([xing.ljust(_frame_size(head, 0), b"\0"), memoryview(mp3)[start:]])


def _frame_size(mp3: bytes, start: int) -> int:
    """Returns 0 if no frame starts there."""
    if not _MP3_FRAME.match(mp3, start) or mp3[start + 2] & 0x0C == 0x0C:
        return 0
    version, rates = mp3[start + 1] >> 3 & 3, mp3[start + 2]
    rate = (44_100, 48_000, 32_000)[rates >> 2 & 3] // {_MPEG_1: 1, 2: 2, 0: 4}[version]
    samples, kilobits = (1152, _MPEG_1_KILOBITS) if version == _MPEG_1 else (576, _MPEG_2_KILOBITS)
    return samples * 125 * kilobits[(rates >> 4) - 1] // rate + (rates >> 1 & 1)


def mend(file: bytes) -> bytes:
    """Some tools write whole files that libsndfile would not read to the end. This rewrites their headers."""
    if file.startswith(b"OggS") and not _ends_with_whole_page(file):
        raise Refused("it is damaged: its last page is incomplete")
    if file.startswith(b"OggS") and file[28:33] == b"\x7fFLAC":
        raise Refused("expected Vorbis or Opus in an Ogg file, got FLAC: send that as a FLAC file")
    if _frame_size(file, _after_tags(file)) and not states_its_length(file):
        return _with_room_for_all_frames(file)
    if file.startswith(b"fLaC", _after_tags(file)) and file[-128:-125] == b"TAG":
        return file[:-128]
    if file.startswith(b"RF64") and file[12:16] == b"ds64" and len(file) >= 44:
        size, data_size = struct.unpack_from("<QQ", file, 20)
        if not size:  # written to a pipe
            return file[:20] + struct.pack("<QQ", len(file) - 8, len(file) - file.find(b"data") - 8) + file[36:]
        if data_size > len(file) - file.find(b"data") - 8 + 64:
            raise Refused(ENDS_EARLY)
    empty = file.find(b"data\0\0\0\0", 0, 4096)
    if file.startswith(b"RIFF") and empty > 0:
        # A recorder that streams fills in no sizes. Where it did, what follows is other chunks and not sound.
        is_unfinished = int.from_bytes(file[4:8], "little") <= empty
        if is_unfinished and len(file) > empty + 8:
            return b"RIFF" + _OPEN_SIZE + file[8 : empty + 4] + _OPEN_SIZE + file[empty + 8 :]
    return file


def more_mp3(mp3: bytes, position: int) -> bytes:
    """Returns the rest from the next sound on. A tag may hold what looks like a frame, but not several in a row."""
    for found in islice(_MP3_FRAME.finditer(mp3, max(position, 1)), _MAX_FALSE_FRAMES):
        end = found.start()
        for _ in range(_FRAMES_IN_A_ROW):
            size = _frame_size(mp3, end)
            if not size:
                break
            end += size
        else:
            return mp3[found.start() :]
    return b""
