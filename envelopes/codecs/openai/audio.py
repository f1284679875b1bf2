"""The codecs of OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`: from a form to a request."""

import re
from collections.abc import Callable
from functools import partial

from v2serve.envelopes.codecs import Codec, Served
from v2serve.envelopes.codecs.forms import list_multipart
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import show
from v2serve.envelopes.messages import Answer, Buffer, Reply, Request, Tensor
from v2serve.envelopes.params import parse_bool

from .common import check_model_name, refuse, refuse_unsupported, scan
from .transcripts import FORMATS, TIMED_FORMATS, StreamedTranscript, write_transcript

FORM_TYPE_HEADER = "v2serve-form-type"
"""The body's Content-Type, which TorchServe would act on."""

_MODEL_PART = re.compile(rb'name=(?<=[; ]name=)"?model"?\r\n(?:[^\r\n]{1,160}+\r\n){0,4}+\r\n([^\r\n]{0,256}+)\r\n--')
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), ()),
    "chunking_strategy": ("auto",),
    "timestamp_granularities": ("segment",),
}
_READ_HERE = {"model", "response_format", "stream", *_UNSUPPORTED}


def read_model_name(body: Buffer) -> str:
    """For the front: one scan, which copies nothing of the file."""
    if len(names := scan(_MODEL_PART, body)) != 1:
        raise BadField("model", f'expected a multipart form with one "model" field, got {show(sorted(names))}')
    return names.pop()


def _decode(
    task: str, body: Buffer, headers: dict[str, str], model: Served
) -> tuple[Request, Callable[[Answer], Reply]]:
    file, fields = _read_form(bytes(body), headers.get(FORM_TYPE_HEADER, ""))
    check_model_name(fields, model)
    info = model.info
    inputs, outputs = ({spec["name"] for spec in specs} for specs in (info.inputs, info.outputs))
    if "audio" not in inputs or "text" not in outputs:
        raise BadField("model", f"model {model.name!r} is no speech model: it needs input 'audio' and output 'text'")
    timed = TIMED_FORMATS if outputs >= {"segment", "segment_times", "language", "duration"} else ()
    formats = [own for own in FORMATS if own in timed or own not in TIMED_FORMATS]
    if (form := fields.get("response_format", "json")) not in formats:
        raise BadField("response_format", f'expected "response_format" as one of {formats}, got {show(form)}')
    parameters: dict[str, object] = {name: own for name, own in fields.items() if name not in _READ_HERE}
    if task == "translate":
        if "task" not in info.parameters:
            raise BadField("model", f"model {model.name!r} cannot translate: it takes no parameter 'task'")
        parameters["task"] = task
    if form in timed:
        parameters["return_timestamps"] = True
    request = Request({"audio": Tensor("audio", "BYTES", objects([file]))}, None, parameters)
    try:
        streams = parse_bool(fields.get("stream", False))
    except ValueError:
        raise BadField("stream", f'expected "stream" as true or false, got {show(fields["stream"])}') from None
    if streams and form in timed:
        raise BadField("stream", f'a stream has no times: leave out "stream", or "response_format" {form}')
    return request, StreamedTranscript() if streams else partial(write_transcript, form, task)


def _read_form(body: bytes, content_type: str) -> tuple[bytes, dict[str, str]]:
    files, fields = [], {}
    for given, part in list_multipart(body, content_type):
        name = given.partition("[")[0]  # as clients spell lists and objects
        if name == "file":
            files.append(part.data)
        elif part.data:
            try:
                fields[name] = part.data.decode()
            except UnicodeDecodeError:
                raise BadField(name, f'expected {show(name)} as UTF-8 text: the recording goes in "file"') from None
            refuse_unsupported({name: fields[name]}, _UNSUPPORTED)
    if len(files) != 1:
        raise BadField("file", f'expected one "file", got {len(files)}')
    return files[0], fields


TRANSCRIPTIONS_CODEC, TRANSLATIONS_CODEC = (Codec(partial(_decode, own), refuse) for own in ("transcribe", "translate"))
