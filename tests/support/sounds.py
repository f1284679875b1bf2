import io
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

WHISPER = "openai/whisper-tiny"
RATE = 16_000


def as_file(samples, rate=RATE, kind="WAV", subtype=None):
    file = io.BytesIO()
    with soundfile.SoundFile(
        file, "w", rate, 1 if samples.ndim == 1 else samples.shape[1], subtype, format=kind
    ) as sound:
        for start in range(0, len(samples), RATE):  # its Ogg encoder overflows the stack on more
            sound.write(samples[start : start + RATE])
    return file.getvalue()


def tone(seconds, pitch=440, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def spoken(text, rate=RATE):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    file = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", text])
    return 0.8 * soxr.resample(*soundfile.read(io.BytesIO(file), dtype="float32"), rate)
