import io
import shutil
import subprocess
from types import SimpleNamespace

import av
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


def as_recorded(samples, container, codec, rate=48_000, to_pipe=False, video_seconds=0, **options):
    """One channel, as FFmpeg writes it. To a pipe, as a browser records, it cannot go back to state the length."""
    file = io.BytesIO()
    target = SimpleNamespace(write=file.write) if to_pipe else file
    with av.open(target, "w", format=container, container_options=options) as writer:
        video = writer.add_stream("mpeg4", rate=1, width=16, height=16) if video_seconds else None
        stream = writer.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        writer.mux([*stream.encode(frame), *stream.encode()])
        for _ in range(video_seconds):
            writer.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
    return file.getvalue()


def tone(seconds, pitch=440, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def spoken(text, rate=RATE):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    file = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", text])
    return 0.8 * soxr.resample(*soundfile.read(io.BytesIO(file), dtype="float32"), rate)
