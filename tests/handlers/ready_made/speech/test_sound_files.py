"""An upload is decoded whole or refused, within the limits, and nothing that it names is opened."""

import contextlib
import select
import socket

import numpy as np
import pytest

from support.sounds import RATE, as_file, as_recorded, tone
from v2serve.envelopes import InvalidRequest
from v2serve.handlers.ready_made.speech.sound_files import SoundFile
from v2serve.handlers.ready_made.speech.sounds import SoundDecoder

KINDS = [("WAV", "PCM_24"), ("FLAC", None), ("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")]
RECORDERS = {
    "Chrome": ("webm", "libopus", {"to_pipe": True}),
    "Safari": ("mp4", "aac", {"to_pipe": True, "movflags": "frag_keyframe+empty_moov", "frag_duration": "500000"}),
    "a phone": ("ipod", "aac", {}),
    "a phone, lossless": ("ipod", "alac", {}),
    "a film that outlasts its sound": ("matroska", "libopus", {"video_seconds": 6}),
    "a phone's film": ("mp4", "aac", {"video_seconds": 6}),
    "WebM": ("webm", "libopus", {}),
    "AAC": ("adts", "aac", {}),
    "MPEG": ("mpeg", "mp2", {}),
    "FLAC in Ogg": ("ogg", "flac", {}),
    "a piped WAV": ("wav", "pcm_mulaw", {"to_pipe": True}),
    "a piped FLAC": ("flac", "flac", {"to_pipe": True}),
    "CAF": ("caf", "pcm_s16le", {}),
}


def decode(file, max_seconds=10):
    return SoundDecoder(RATE, max_seconds).decode(file, "it")


@pytest.mark.parametrize("name", RECORDERS)
def test_what_browsers_and_phones_record(name):
    container, codec, options = RECORDERS[name]
    file = as_recorded(tone(3, rate=48_000), container, codec, **options)
    heard = decode(file)
    assert 3 <= len(heard) / RATE < 3.06
    second = heard[RATE : 2 * RATE]
    assert np.abs(np.fft.rfft(second)).argmax() == 440 and second.std() == pytest.approx(tone(1).std(), rel=0.05)
    with pytest.raises(InvalidRequest, match="more than the limit of 2 seconds"):
        decode(file, 2)
    random = np.random.default_rng(0)
    for place in random.integers(min(len(file), 1000), size=20):
        with contextlib.suppress(InvalidRequest):
            assert 0 < len(decode(file[:place] + random.bytes(2) + file[place + 2 :])) <= 10 * RATE


@pytest.mark.parametrize("name", ["Chrome", "Safari", "a phone", "WebM", "AAC", "a piped FLAC"])
def test_a_recording_with_a_hole_is_refused_each_time(name):
    container, codec, options = RECORDERS[name]
    file = as_recorded(np.random.default_rng(0).normal(0, 0.1, 9 * 48_000), container, codec, **options)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="it is damaged"):
            decode(file[: len(file) // 2] + file[len(file) // 2 + 50 :])
    if name in ("a phone", "WebM"):  # these state their lengths
        with pytest.raises(InvalidRequest, match="it is damaged"):
            decode(file[: len(file) // 2])


def test_endless_damage_is_not_read_to_its_end():
    broken_clusters = b"\x1f\x43\xb6\x75\x81\0" * 10**7
    with pytest.raises(InvalidRequest, match="it is damaged"):
        decode(as_recorded(tone(1), "webm", "libopus", to_pipe=True) + broken_clusters)


def test_nothing_that_an_upload_names_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.mp3").write_bytes(as_file(tone(1), kind="MP3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/secret.mp3"
        for named in ("secret.mp3", f"file:{tmp_path}/secret.mp3", url):
            for upload in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{named}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {named}\n",
                named,
            ):
                with pytest.raises(InvalidRequest, match="expected a WAV"):
                    decode(upload.encode())
        assert select.select([listener], [], [], 0)[0] == []


def test_a_tag_may_hold_a_large_picture_or_text_that_is_not_utf8():
    file = as_file(tone(1), kind="MP3")
    frames = b"TIT2\0\0\0\3\0\0\3\xe9\xff" + np.random.default_rng(0).bytes(3 << 20)
    tag = b"ID3\3\0\0" + bytes(len(frames) >> shift & 127 for shift in (21, 14, 7, 0)) + frames
    np.testing.assert_array_equal(decode(tag + file), decode(file))


def test_a_requests_files_share_the_limits():
    decoder, file = SoundDecoder(RATE, 2), as_recorded(tone(1, rate=48_000), "webm", "libopus", to_pipe=True)
    assert [len(decoder.decode(file, "it")) for _ in range(2)] == [RATE, RATE]
    with pytest.raises(InvalidRequest, match="more than the limit of 2 seconds"):
        decoder.decode(file, "it")
    with pytest.raises(InvalidRequest, match="lower its rate or its channels"):
        decode(as_file(np.zeros((192_000, 8)), 192_000, "FLAC"), 2)


@pytest.mark.parametrize(("kind", "subtype"), KINDS)
def test_each_format_at_any_rate_and_channel_count(kind, subtype):
    rates = {"MP3": (8000, 44_100), "OPUS": (8000, 48_000)}.get(subtype or kind, (11_025, 96_000))
    for rate, channels in zip(rates, (1, 2 if kind == "MP3" else 3), strict=True):
        samples = np.zeros((2 * rate, channels), np.float32)
        samples[:, -1] = channels * tone(2, rate=rate)
        file = as_file(samples, rate, kind, subtype)
        heard = SoundDecoder(RATE, 10).decode(file, "it")
        assert 2 <= len(heard) / RATE < 2.03 and np.abs(heard[: 2 * RATE] - tone(2)).mean() < 0.02
        with pytest.raises(InvalidRequest, match="it is damaged"):
            SoundDecoder(RATE, 10).decode(file[: len(file) * 2 // 3], "it")
    if kind in ("FLAC", "OGG"):  # the others have no checksums
        noise = as_file(np.random.default_rng(0).normal(0, 0.1, 9 * RATE), RATE, kind, subtype)
        with pytest.raises(InvalidRequest, match="it is damaged"):
            SoundDecoder(RATE, 10).decode(noise[: len(noise) // 2] + noise[len(noise) // 2 + 50 :], "it")
    if kind in ("MP3", "OGG"):  # as recorders join them
        assert 4 * RATE <= len(SoundDecoder(RATE, 10).decode(file * 2, "it")) < 4.1 * RATE


def without_its_length(samples, rate):
    """An MP3 as an encoder writes it to a pipe. The first frame, which states the length, is gone."""
    file = as_file(samples, rate, "MP3")
    return file[file.index(file[:2], file.index(b"LAME")) :]


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_that_states_no_length_is_heard_to_its_end(rate, channels):
    noise = np.random.default_rng(0).normal(0, 0.2, rate // 4)  # so that its first frames are its largest
    samples = np.concatenate([noise, np.zeros(4 * rate), tone(1, rate=rate)])
    file = without_its_length(np.stack([samples] * channels, 1), rate)
    tag = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    for sent, seconds in [(file, 5.25), (tag + file, 5.25), (file + tag + without_its_length(tone(1), RATE), 6.25)]:
        heard = SoundDecoder(RATE, 10).decode(sent, "it")
        assert seconds <= len(heard) / RATE < seconds + 0.4
        assert np.abs(np.fft.rfft(heard[-RATE:])).argmax() == 440
    with pytest.raises(InvalidRequest, match="more than the limit of 4 seconds"):
        SoundDecoder(RATE, 4).decode(file, "it")


def test_files_from_pipes_recorders_and_taggers_equal_clean_ones():
    wav, large, flac = (as_file(tone(1), kind=kind) for kind in ("WAV", "RF64", "FLAC"))
    for clean, sent in [
        (wav, wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:]),
        (wav, wav[:4] + b"\x24\xf0\xff\x7f" + wav[8:40] + b"\0\xf0\xff\x7f" + wav[44:]),
        (large, large[:20] + bytes(24) + large[44:]),
        (flac, flac + b"TAG" + bytes(125)),
    ]:
        np.testing.assert_array_equal(
            SoundDecoder(RATE, 2).decode(sent, "it"), SoundDecoder(RATE, 2).decode(clean, "it")
        )
    with pytest.raises(InvalidRequest, match="it ends before"):
        SoundDecoder(RATE, 2).decode(large[:-9999], "it")


@pytest.mark.parametrize(("kind", "subtype"), [*KINDS, ("RF64", None)])
def test_a_damaged_header_is_never_the_servers_error(kind, subtype):
    file, random = as_file(tone(0.5), RATE, kind, subtype), np.random.default_rng(0)
    for size in range(60):
        changed = bytearray(file)
        changed[size] = random.integers(256)
        for sent in (file[:size], bytes(changed)):
            with contextlib.suppress(InvalidRequest):
                assert 0 < len(SoundDecoder(RATE, 10).decode(sent, "it")) <= 10 * RATE


@pytest.mark.parametrize(("kind", "subtype"), KINDS)
def test_the_duration_is_limited_before_decoding(monkeypatch, kind, subtype):
    file = as_file(tone(3), RATE, kind, subtype)
    monkeypatch.setattr(SoundFile, "frames", None)
    with pytest.raises(InvalidRequest, match="more than the limit of 2 seconds"):
        SoundDecoder(RATE, 2).decode(file, "it")
