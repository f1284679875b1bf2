"""Streams a melody as sound, a note in each chunk. New melodies join between notes."""

import torch

from v2serve.handlers import Handler, Ragged, Spec

RATE, NOTE_SECONDS = 16_000, 0.25


class Melody(Handler):
    inputs = {"pitches": Spec("FP32", [-1, -1], minimum=0, maximum=RATE / 2)}
    outputs = {"sound": Spec("FP32", [-1, -1])}
    example = {"pitches": [[262.0, 330.0, 392.0]]}

    def load(self):
        self.times = torch.arange(int(RATE * NOTE_SECONDS), device=self.device) / RATE
        self.unplayed = {}

    def prepare(self, request):
        return {"pitches": Ragged([pitches if len(pitches) else [0.0] for pitches in request["pitches"]])}

    def join(self, batch):
        self.unplayed.update(zip(batch.row_ids, batch.unpad("pitches", batch["pitches"]), strict=True))

    def step(self):
        pitches = torch.stack([left[0] for left in self.unplayed.values()])
        self.unplayed = {row: left[1:] for row, left in self.unplayed.items()}
        sound = torch.sin(2 * torch.pi * pitches[:, None] * self.times) * torch.exp(-8 * self.times)
        return list(self.unplayed), {"sound": sound}, [not len(left) for left in self.unplayed.values()]

    def leave(self, rows):
        for row in rows:
            del self.unplayed[row]
