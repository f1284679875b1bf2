"""Reads an uploaded file's sound with FFmpeg, through PyAV: all of it, and nothing outside the file."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from v2serve.handlers.ready_made.pretrained import require

av = require("av", "speech")
# FFmpeg reads on past damage, and only logs it. PyAV would drop a line that an earlier request had caused too.
av.logging.set_level(max(av.logging.get_level() or 0, av.logging.WARNING))
av.logging.set_skip_repeated(False)

_EXPECTED = "expected a WAV, FLAC, MP3, Ogg, WebM, MP4, M4A, MPEG, AAC, AIFF, CAF, AMR or WMA file"
# None of these names other files, as a playlist does.
_FORMATS = ("wav", "w64", "flac", "mp3", "ogg", "matroska", "mov", "mpeg", "mpegts", "aac", "aiff", "caf", "amr", "asf")
_CODECS = [
    *("aac", "aac_latm", "ac3", "eac3", "alac", "amrnb", "amrwb", "flac", "gsm", "gsm_ms", "opus", "speex", "vorbis"),
    *("mp1float", "mp2float", "mp2", "mp3float", "wmav1", "wmav2", "wmapro"),
    *sorted(name for name in av.codecs_available if name.startswith(("pcm_", "adpcm_"))),
]
# FFmpeg would otherwise decode some of a film's pictures as it opens the file.
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none", "codec_whitelist": ",".join(_CODECS)}
# These formats do not mark where their sound ends, so a tag or padding reaches the decoder.
_UNFRAMED = ("mp3", "aac", "wav")
_MAX_BAD_PACKETS, _MAX_LOG_LINES = 4096, 100_000
# A WAV file from a pipe claims 2 or 4 GB, which is not its length.
_MAX_WAV_BYTES = 10**9
_MAX_OGG_PAGE = 255 * 255
# Encoders differ by a frame or two in the length that they state, and round the times of frames.
_LENGTH_TOLERANCE, _TIME_TOLERANCE = 0.25, 0.01

Log = list[tuple[int, str, str]]
"""Each line's level, source and text."""


class Refused(Exception):
    """A file's fault, to which the caller adds the file's name."""


class _Reader(io.BytesIO):
    def __init__(self, file: bytes, claimed_size: int = 0, is_seekable: bool = True) -> None:
        super().__init__(file)
        self._size, self._is_seekable = claimed_size or len(file), is_seekable
        self.log: Log = []

    def read(self, size: int | None = -1) -> bytes:
        """FFmpeg may log a line for every few bytes of a damaged file, without returning. This makes it stop."""
        return super().read(size) if len(self.log) <= _MAX_LOG_LINES else b""

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(self._size + offset) if whence == io.SEEK_END else super().seek(offset, whence)


class SoundFile:
    def __init__(self, file: bytes) -> None:
        self._file = file
        self._format = ""
        self.stated_seconds = self._read_length(_Reader(file))
        """The length that the file gives for itself, or 0."""
        if self._format == "wav":  # FFmpeg passes over its header's length unless the file seems to be that long
            self.stated_seconds = self._read_length(_Reader(file, claimed_size=_MAX_WAV_BYTES))

    def frames(self) -> Generator[Any, None, None]:
        """Yields PyAV's frames. Some damage shows only after the last."""
        reader = _Reader(self._file)
        if self._format == "ogg":  # FFmpeg drops an unfinished page unseen. Filled up, that page fails its checksum.
            reader = _Reader(self._file + bytes(_MAX_OGG_PAGE), is_seekable=False)
        options = {"ignore_length": "1"} if self._format == "wav" and not self.stated_seconds else {}
        seconds = end = 0.0
        has_gap = False
        with self._opened(reader, **options) as (container, log):
            for frame in _decoded(container):
                start = end if frame.time is None else frame.time
                has_gap |= seconds > 0 and start > end + _TIME_TOLERANCE
                seconds += frame.samples / frame.sample_rate
                end = start + frame.samples / frame.sample_rate
                yield frame
        errors = [line for level, _, line in log if level <= av.logging.ERROR]
        # A gap also comes of a recorder's pause, and an error of a tag at the end. Joined MP3 files cause both.
        if (has_gap and errors and self._format != "mp3") or any("CRC mismatch" in line for line in errors):
            raise Refused("it is damaged: a part of it is missing or corrupt")
        if max(seconds, end) < self.stated_seconds - _LENGTH_TOLERANCE:
            raise Refused("it is damaged: it ends before the length that its header gives")

    def _read_length(self, reader: _Reader) -> float:
        with self._opened(reader) as (container, log):
            stream = container.streams.best("audio")
            if stream is None or any("Estimating duration" in line for _, _, line in log):
                return 0.0
            if stream.duration:
                return max(0.0, float(stream.duration * stream.time_base))
            is_only_sound = len(container.streams) == 1  # a film may last longer than its sound
            return max(0.0, float(container.duration or 0) / int(av.time_base)) if is_only_sound else 0.0

    @contextmanager
    def _opened(self, reader: _Reader, **options: str) -> Iterator[tuple[Any, Log]]:
        with av.logging.Capture() as log:
            reader.log = log
            try:
                with av.open(reader, "r", container_options=_OPTIONS | options, metadata_errors="ignore") as container:
                    self._format = container.format.name
                    yield container, log
            except av.FFmpegError as error:
                errors = [(source, line.strip()) for level, source, line in log if level <= av.logging.ERROR]
                reasons = [line for source, line in errors if source.partition(",")[0] in _FORMATS]
                if not (self._format or reasons or isinstance(error, EOFError)):
                    raise Refused(f"{_EXPECTED}, got bytes that start {self._file[:12]!r}") from None
                other = ", or joins recordings of different rates or codecs" if self._format == "ogg" else ""
                raise Refused(f"it is damaged{other}: {reasons[-1] if reasons else error.strerror}") from None
            except IndexError:  # PyAV raises this for a track that it did not see at the start
                raise Refused("it is damaged, or a new track begins in the middle of it") from None
        if len(log) > _MAX_LOG_LINES:
            raise Refused(f"it is damaged: {log[-1][2].strip()}")


def _decoded(container: Any) -> Iterator[Any]:
    stream = container.streams.best("audio")
    if stream is None:
        raise Refused("it has no sound")
    decoder = stream.codec_context
    if decoder is None or decoder.name not in _CODECS:
        raise Refused(f"its codec, {decoder.name if decoder else 'unknown'}, is not supported: convert it to FLAC")
    decoder.thread_count = 1  # the log is captured only in this thread
    bad_packets = 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name not in _UNFRAMED:
                raise
            frames = []
        bad_packets += not frames
        if bad_packets > _MAX_BAD_PACKETS:
            raise Refused(f"it is damaged: more than {_MAX_BAD_PACKETS} of its packets hold no sound")
        yield from frames
