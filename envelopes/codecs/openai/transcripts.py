"""A speech model's outputs in OpenAI's formats: JSON, plain text, subtitles, or events."""

import math
from typing import Any

from v2serve.envelopes.codecs.json_writer import as_event, dumps
from v2serve.envelopes.codecs.torchserve.plain import by_name
from v2serve.envelopes.messages import Answer, Reply, StreamEncoder

from .common import notes_of

TIMED_FORMATS = ("verbose_json", "srt", "vtt")
FORMATS = ("json", "text", *TIMED_FORMATS)


def write_transcript(form: str, task: str, answer: Answer) -> Reply:
    outputs = by_name(answer, is_lone=True)
    document: dict[str, Any] = {"text": outputs["text"].strip()}
    if form in ("json", "verbose_json"):
        if "duration" in outputs:
            document["usage"] = {"type": "duration", "seconds": math.ceil(outputs["duration"])}
        if form == "verbose_json":
            # OpenAI's type for a translation has the language of the text, in this spelling.
            language = "english" if task == "translate" else outputs["language"]
            document |= {"task": task, "language": language, "duration": outputs["duration"]}
            document["segments"] = _segments(outputs)
            if "word" in outputs and "word_times" in outputs:
                timed = zip(outputs["word"], outputs["word_times"], strict=True)
                document["words"] = [{"word": word, "start": start, "end": end} for word, (start, end) in timed]
        return Reply(200, dumps(document | notes_of(answer)))
    text = f"{document['text']}\n" if form == "text" else _subtitles(form, _segments(outputs))
    headers = {"content-type": f"text/{'vtt' if form == 'vtt' else 'plain'}; charset=utf-8"}
    if answer.parameters.get("truncated"):  # a plain text has no place to say so
        headers["x-truncated"] = "true"
    return Reply(200, text.encode(), head=("", headers))


class StreamedTranscript(StreamEncoder):
    def __init__(self) -> None:
        self._text = ""
        self._notes: dict[str, Any] = {}

    def chunk(self, answer: Answer) -> bytes:
        self._notes |= notes_of(answer)
        text = by_name(answer, is_lone=True)["text"]
        delta = text if self._text else text.lstrip()
        self._text += delta
        return as_event(dumps({"type": "transcript.text.delta", "delta": delta})) if delta else b""

    def end(self) -> bytes:
        return as_event(dumps({"type": "transcript.text.done", "text": self._text, **self._notes}))


def _segments(outputs: dict[str, Any]) -> list[dict[str, Any]]:
    timed = enumerate(zip(outputs["segment"], outputs["segment_times"], strict=True))
    segments = [{"id": index, "start": start, "end": end, "text": text} for index, (text, (start, end)) in timed]
    for segment, details in zip(segments, outputs.get("segment_details", ()), strict=False):
        segment |= details
    return segments


def _subtitles(form: str, segments: list[dict[str, Any]]) -> str:
    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        start, end = (_clock(segment[edge], "." if form == "vtt" else ",") for edge in ("start", "end"))
        text = " ".join(segment["text"].replace("-->", "->").split())  # an arrow or an empty line would end the cue
        if form == "srt":
            cues.append(f"{number}\n")
        cues.append(f"{start} --> {end}\n{text}\n\n")
    return "".join(cues)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
