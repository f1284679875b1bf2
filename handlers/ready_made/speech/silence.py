"""Finds the stretches of a recording that cannot hold speech. Whisper makes up words for such stretches."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from v2serve.envelopes.datatypes import Array

_BANDS_IN_HZ = ((150, 1000), (1000, 4000))
_HOPS_IN_A_SPECTRUM, _SPECTRA_AT_ONCE = 3, 3000
# These are counts of frames, which last 10 ms. A click is shorter than the first, and a syllable than the second.
_CLICK_FRAMES, _SYLLABLE_FRAMES = 9, 101
# These are powers, of which full scale has 1: -30 dB, and less than 16 bits can hold.
_LOUD, _INAUDIBLE = 1e-3, 1e-10
# Steady noise varies by less than this factor, which is 5 dB.
_RISE = 3.2


def sounding_frames(samples: Array, rate: int, hop: int) -> Array:
    """Tells for each `hop` samples whether the sound is loud, or rises and falls as even faint speech does."""
    powers = _band_powers(samples, rate, hop) + _INAUDIBLE
    powers = np.median(_around(powers, _CLICK_FRAMES), -1)
    # The background follows a lasting change of level, and passes under a syllable.
    background = _around(_around(powers, _SYLLABLE_FRAMES).min(-1), _SYLLABLE_FRAMES).max(-1)
    sounding: Array = ((powers > _LOUD) | (powers > _RISE * background)).any(1)
    return sounding


def _band_powers(samples: Array, rate: int, hop: int) -> Array:
    size = _HOPS_IN_A_SPECTRUM * hop
    frames = sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop]
    taper, pitches = np.hanning(size), np.fft.rfftfreq(size, 1 / rate)
    bands = np.stack([(low <= pitches) & (pitches < high) for low, high in _BANDS_IN_HZ], 1)
    powers = []
    for start in range(0, len(frames), _SPECTRA_AT_ONCE):
        part = frames[start : start + _SPECTRA_AT_ONCE]
        spectra = np.fft.rfft((part - part.mean(1, keepdims=True)) * taper)
        powers.append(np.abs(spectra) ** 2 @ bands)
    scaled: Array = np.concatenate(powers) * (2 / size / float(taper @ taper))
    return scaled


def _around(values: Array, count: int) -> Array:
    """Each frame's `count` nearest frames, along a new last axis."""
    return sliding_window_view(np.pad(values, ((count // 2, count // 2), (0, 0)), "reflect"), count, axis=0)
