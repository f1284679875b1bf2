"""Runs windows of sound through a CTC model together, so that each gets what it would get alone."""

from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.envelopes.datatypes import Array

Features = Mapping[str, torch.Tensor]

# The convolutions need this much sound to give a frame.
_LEAST_SECONDS = 0.1
# A window shares a forward with one that is at most this many times as long. Padding is cheap on a GPU.
_MOST_PADDING = {"cpu": 1.25, "cuda": 4.0}


class CtcModel:
    def __init__(self, model: Any, extractor: Any) -> None:
        self._model, self._extractor = model, extractor
        self.rate: int = extractor.sampling_rate
        noise = np.random.default_rng(0).normal(0, 0.1, 5 * self.rate // 2).astype(np.float32)
        probes = [self._features(noise), self._features(noise[: self.rate // 2])]
        with torch.inference_mode():
            alone = [self._stacked([probe])[0] for probe in probes]
        self.hop = round(2 * self.rate / (len(alone[0]) - len(alone[1])))
        """The samples from one frame of the output to the next."""
        tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
        self.can_pad = "input_values" in probes[0] and passes_check(
            "padded batches of sound", lambda: require_same(self._padded(probes), alone, tolerance)
        )

    def logprobs(self, windows: list[Array]) -> list[Array]:
        """Each window's log-probabilities, as frames by tokens."""
        results: dict[int, Array] = {}
        for group in self._groups([len(window) for window in windows]):
            rows = [self._features(windows[index]) for index in group]
            is_even = len(windows[group[0]]) == len(windows[group[-1]])
            for index, logits in zip(group, self._stacked(rows) if is_even else self._padded(rows), strict=True):
                results[index] = logits.float().log_softmax(-1).cpu().numpy()
        return [results[index] for index in range(len(windows))]

    def _groups(self, lengths: list[int]) -> list[list[int]]:
        most = _MOST_PADDING.get(self._model.device.type, 1) if self.can_pad else 1
        groups: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if not groups or lengths[index] > most * lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(index)
        return groups

    def _features(self, sound: Array) -> Features:
        """The extractor scales a sound by its own level, so it is given one at a time."""
        sound = np.pad(sound, (0, max(0, round(_LEAST_SECONDS * self.rate) - len(sound))))
        features = self._extractor(sound, sampling_rate=self.rate, return_tensors="pt")
        model = self._model
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
            for name, value in features.items()
        }

    def _stacked(self, rows: list[Features]) -> list[torch.Tensor]:
        return list(self._model(**{name: torch.cat([row[name] for row in rows]) for name in rows[0]}).logits)

    def _padded(self, rows: list[Features]) -> list[torch.Tensor]:
        """wav2vec2's first convolution may normalise over time, padding and all. So the convolutions get each alone."""
        convolutions, sounds = self._model.base_model.feature_extractor, [row["input_values"][0] for row in rows]
        frames = [convolutions(sound[None])[0].T for sound in sounds]
        convolved = _pad(frames).transpose(1, 2)
        mask = _pad([torch.ones_like(sound, dtype=torch.long) for sound in sounds])
        with patch.object(convolutions, "forward", lambda _: convolved):
            logits = self._model(_pad(sounds), attention_mask=mask).logits
        return [row[: len(unpadded)] for row, unpadded in zip(logits, frames, strict=True)]


def _pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
