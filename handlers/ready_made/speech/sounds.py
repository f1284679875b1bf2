"""Turns an uploaded recording into samples: one channel, at the model's rate, within the request's limits."""

import io
import wave
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from typing import Any

import numpy as np

from v2serve.envelopes.datatypes import Array
from v2serve.handlers import InvalidRequest

from .sound_files import Refused, SoundFile, av

_RATES, _MAX_CHANNELS = range(1000, 768_001), 64
# Silence packs into almost nothing, and costs as much to decode. A second may hold this many samples on average.
_SAMPLES_A_SECOND = 8 * 48_000
# A smaller frame costs as much time as one of this many samples.
_LEAST_FRAME_SAMPLES = 768
_MAX_FORMAT_CHANGES = 256
_BLOCK_SAMPLES = 1 << 18
_POLARITIES_A_SECOND = 4


class SoundDecoder:
    """Decodes one request's files, which share its limit."""

    def __init__(self, rate: int, max_seconds: int) -> None:
        self._rate, self._max_seconds = rate, max_seconds
        self._seconds = 0.0
        self._samples = 0

    def decode(self, encoded: bytes, label: str) -> Array:
        try:
            blocks = list(self._blocks(SoundFile(encoded)))
        except Refused as error:
            raise InvalidRequest(f"{label}: {error}") from None
        if not blocks:
            raise InvalidRequest(f"{label}: it has no sound")
        return np.concatenate(blocks)

    def _blocks(self, file: SoundFile) -> Iterator[Array]:
        self._check_length(self._seconds + file.stated_seconds)
        with closing(file.frames()) as frames:
            # Files that were joined may differ in their rates and channels.
            runs = groupby(map(self._counted, frames), lambda at: (at.sample_rate, at.layout.name, at.format.name))
            for number, ((rate, _, _), run) in enumerate(runs):
                if number > _MAX_FORMAT_CHANGES:
                    raise Refused(f"its rate or its channels change more than the limit of {_MAX_FORMAT_CHANGES} times")
                try:
                    yield from _resampled(_mono_blocks(run, rate), rate, self._rate)
                except av.FFmpegError as error:
                    raise Refused(f"its samples cannot be converted: {error.strerror}") from None

    def _counted(self, frame: Any) -> Any:
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if rate not in _RATES:
            raise Refused(f"expected {_RATES[0]} to {_RATES[-1]} samples a second, got {rate}")
        if channels > _MAX_CHANNELS:
            raise Refused(f"expected at most {_MAX_CHANNELS} channels, got {channels}")
        self._seconds += frame.samples / rate
        self._check_length(self._seconds)
        self._samples += max(frame.samples * channels, _LEAST_FRAME_SAMPLES)
        most = self._max_seconds * _SAMPLES_A_SECOND
        if self._samples > most:
            raise Refused(f"the request holds more than the limit of {most} samples: lower its rate or its channels")
        frame.pts = None  # the times may jump, which FFmpeg's filters must not act on
        return frame

    def _check_length(self, seconds: float) -> None:
        if round(seconds, 6) > self._max_seconds:
            limit = f"{self._max_seconds} seconds (the setting max_seconds)"
            raise Refused(f"the request's audio lasts at least {seconds:.1f} seconds, more than the limit of {limit}")


def _mono_blocks(frames: Iterator[Any], rate: int) -> Iterator[Array]:
    first = next(frames)
    channels = first.layout.nb_channels
    for frame in _converted(chain([first], frames), frame_size=_BLOCK_SAMPLES // channels):
        block = frame.to_ndarray().reshape(-1, channels)
        if not np.abs(block).max() < 1e6:
            raise Refused("it is damaged: some samples are not finite, or far out of range")
        yield _mix_down(block, rate)


def _resampled(blocks: Iterable[Array], rate: int, new_rate: int) -> Iterator[Array]:
    def as_frame(block: Array) -> Any:
        frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
        frame.sample_rate = rate
        return frame

    is_empty = True
    for frame in _converted(map(as_frame, blocks), rate=new_rate):
        is_empty = False
        yield frame.to_ndarray()[0]
    if is_empty:  # the resampler drops a sound of a few samples
        yield np.zeros(1, np.float32)


def _converted(frames: Iterable[Any], **changes: int) -> Iterator[Any]:
    """The frames as interleaved FP32."""
    resampler = av.AudioResampler(format="flt", **changes)
    for frame in chain(frames, [None]):
        yield from resampler.resample(frame)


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
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes((3276 * np.sin(np.arange(1600) / 4)).astype(np.int16).tobytes())
    return file.getvalue()
