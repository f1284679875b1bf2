"""Decodes an uploaded recording: one channel, at the model's rate, whole or not at all."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import Array
from v2serve.handlers import InvalidRequest
from v2serve.handlers.ready_made.pretrained import require

from .sound_files import ENDS_EARLY, MAX_PARTS, Refused, mend, more_mp3, split_ogg, states_its_length

soundfile = require("soundfile", "speech")
soxr = require("soxr", "speech")

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG")
_RATES = range(1000, 768_001)
# Silence packs into almost nothing, and costs as much to decode. A second may hold this many samples on average.
_SAMPLES_A_SECOND = 8 * 48_000
_BLOCK_SAMPLES = 1 << 18
_POLARITIES_A_SECOND = 4
_UNKNOWN_LENGTH = 1 << 62
# libsndfile reads on past these, and only notes them. A WAV from a pipe declares about 2 or 4 GB.
_OGG_DAMAGE = re.compile(r"reports a hole")
_SHORT_WAV = re.compile(r"^data : (\d{1,9}) \(should be (\d+)\)", re.MULTILINE)


class _InOrder(soundfile.SoundFile):  # type: ignore[misc, name-defined]
    def seekable(self) -> bool:
        """soundfile would seek after each read, which is inexact in an MP3 and fails in a FLAC of unknown length."""
        return False


class SoundDecoder:
    """Decodes one request's files, which share its limit."""

    def __init__(self, rate: int, max_seconds: int) -> None:
        self._rate, self._max_seconds = rate, max_seconds
        self._seconds = self._samples = 0.0

    def decode(self, encoded: bytes, label: str) -> Array:
        try:
            samples = np.concatenate([np.empty(0, np.float32), *self._blocks(encoded)])
        except soundfile.LibsndfileError as error:
            problem = f"it is damaged: {error.error_string}"
            if error.code == 1:  # libsndfile does not know the format
                problem = f"expected a WAV, FLAC, MP3 or Ogg file, got bytes that start {encoded[:12]!r}"
        except Refused as error:
            problem = str(error)
        else:
            if not len(samples):
                problem = "it has no sound"
            elif np.abs(samples).max() < 1e6:
                return samples
            else:
                problem = "it is damaged: some samples are not finite, or far out of range"
        raise InvalidRequest(f"{label}: {problem}")

    def _blocks(self, encoded: bytes) -> Iterator[Array]:
        """libsndfile stops after the first of several joined files."""
        parts = split_ogg(encoded)
        for _ in range(MAX_PARTS):
            is_stated = states_its_length(parts[0])
            part = mend(parts.pop(0))
            with io.BytesIO(part) as file, _InOrder(file) as sound:
                yield from self._read(sound, sound.format != "MP3" or is_stated)
                if sound.format == "MP3" and (rest := more_mp3(part, file.tell())):
                    parts.append(rest)
            if not parts:
                return
        raise Refused(f"it is made of more than the limit of {MAX_PARTS} joined files")

    def _read(self, sound: Any, is_stated: bool) -> Iterator[Array]:
        if sound.format not in _FORMATS:
            raise Refused(f"expected a WAV, FLAC, MP3 or Ogg file, got {sound.format}")
        if sound.samplerate not in _RATES:
            raise Refused(f"expected {_RATES[0]} to {_RATES[-1]} samples a second, got {sound.samplerate}")
        stated = sound.frames if is_stated and sound.frames < _UNKNOWN_LENGTH else 0
        self._check(sound, stated)  # from the header, before a sample is decoded
        resampler = soxr.ResampleStream(sound.samplerate, self._rate, 1) if sound.samplerate != self._rate else None
        frames = 0
        while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, "float32", always_2d=True)):
            frames += len(block)
            self._check(sound, frames)
            with np.errstate(all="ignore"):
                mono = _mix_down(block, sound.samplerate)
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
        short = _SHORT_WAV.search(sound.extra_info)
        # Encoders differ by a frame or two in what they count.
        if frames < stated - sound.samplerate // 8 or (short and int(short[1]) > int(short[2]) + 64):
            raise Refused(ENDS_EARLY)
        if sound.format == "OGG" and _OGG_DAMAGE.search(sound.extra_info):
            raise Refused("it is damaged: a page is missing or corrupt")
        self._seconds += frames / sound.samplerate
        self._samples += frames * sound.channels

    def _check(self, sound: Any, frames: int) -> None:
        seconds, most = self._seconds + frames / sound.samplerate, self._max_seconds * _SAMPLES_A_SECOND
        if seconds > self._max_seconds:
            limit = f"{self._max_seconds} seconds (the setting max_seconds)"
            raise Refused(f"the request's audio lasts at least {seconds:.1f} seconds, more than the limit of {limit}")
        if self._samples + frames * sound.channels > most:
            raise Refused(f"the request holds more than the limit of {most} samples: lower its rate or its channels")


def _mix_down(block: Array, rate: int) -> Array:
    """The channels' mean. Where they cancel each other, those of opposite polarity are inverted first."""
    channels, size = block.shape[1], rate // _POLARITIES_A_SECOND
    weights = np.full(channels, 1 / channels, np.float32)
    mono: Array = block @ weights
    if channels == 1:
        return mono
    for start in range(0, len(block), size):
        piece, mixed = block[start : start + size], mono[start : start + size]
        piece = piece - piece.mean(0)
        powers = np.square(piece).mean(0)
        # The mean of unrelated channels would have twice this power.
        if mixed.var() < powers.sum() / channels**2 / 2:
            leader = piece[:, np.argmax(powers >= powers.max() / 2)]
            mixed[:] = mixed.mean() + piece @ np.copysign(weights, leader @ piece)
    return mono


def beep_wav() -> bytes:
    """Makes a sound for the warm-up, as silence would not reach the model."""
    file = io.BytesIO()
    soundfile.write(file, 0.1 * np.sin(np.arange(1600) / 4), 16_000, format="WAV")
    return file.getvalue()
