"""The codecs of OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`: from a form to a request."""

import re
from functools import partial

from v2serve.envelopes.codecs import Codec, Encoder, Served
from v2serve.envelopes.codecs.forms import read_multipart
from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.datatypes import objects
from v2serve.envelopes.errors import show
from v2serve.envelopes.messages import Buffer, Request, Tensor
from v2serve.envelopes.params import parse_bool

from .common import check_model_name, has_tensors, refuse, refuse_unsupported, scan
from .transcripts import FORMATS, TIMED_FORMATS, StreamedTranscript, write_transcript

FORM_TYPE_HEADER = "v2serve-form-type"
"""This carries the body's Content-Type, as TorchServe would act on the real header."""

_MODEL_PART = re.compile(rb'name=(?<=[; ]name=)"?model"?\r\n(?:[^\r\n]{1,160}+\r\n){0,4}+\r\n([^\r\n]{0,256}+)\r\n--')
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), ()),
    "chunking_strategy": ("auto",),
    "timestamp_granularities": ("segment", "word"),
}
_READ_HERE = {"model", "response_format", "stream", *_UNSUPPORTED}


def read_model_name(body: Buffer) -> str:
    """The front routes by this name. The scan copies nothing of the file."""
    names = scan(_MODEL_PART, body)
    if len(names) != 1:
        raise BadField("model", f'expected a multipart form with one "model" field, got {show(sorted(names))}')
    return names.pop()


def _decode(task: str, body: Buffer, headers: dict[str, str], model: Served) -> tuple[Request, Encoder]:
    file, fields = _read_form(bytes(body), headers.get(FORM_TYPE_HEADER, ""))
    check_model_name(fields, model)
    info = model.info
    if not has_tensors(info, {"audio"}, {"text"}):
        raise BadField("model", f"model {model.name!r} is no speech model: it needs input 'audio' and output 'text'")
    has_times = has_tensors(info, set(), {"segment", "segment_times", "language", "duration"})
    formats = [name for name in FORMATS if has_times or name not in TIMED_FORMATS]
    form = fields.get("response_format", "json")
    if form not in formats:
        raise BadField("response_format", f'expected "response_format" as one of {formats}, got {show(form)}')
    parameters: dict[str, object] = {name: value for name, value in fields.items() if name not in _READ_HERE}
    if task == "translate":
        if "task" not in info.parameters:
            raise BadField("model", f"model {model.name!r} cannot translate: it takes no parameter 'task'")
        parameters["task"] = task
    if form in TIMED_FORMATS:
        parameters["return_timestamps"] = True
    if form == "verbose_json" and "details" in info.parameters:
        parameters["details"] = True
    if fields.get("timestamp_granularities") == "word":
        if form != "verbose_json":
            raise BadField("response_format", 'only "response_format" verbose_json has the times of words')
        if "word_timestamps" not in info.parameters:
            raise BadField("timestamp_granularities", f"model {model.name!r} does not give the times of words")
        parameters["word_timestamps"] = True
    request = Request({"audio": Tensor("audio", "BYTES", objects([file]))}, None, parameters)
    try:
        streams = parse_bool(fields.get("stream", False))
    except ValueError:
        raise BadField("stream", f'expected "stream" as true or false, got {show(fields["stream"])}') from None
    if streams and form in TIMED_FORMATS:
        raise BadField("stream", f'a stream has no times: leave out "stream", or "response_format" {form}')
    return request, StreamedTranscript() if streams else partial(write_transcript, form, task)


def _read_form(body: bytes, content_type: str) -> tuple[bytes, dict[str, str]]:
    files, fields = [], {}
    for given, part in read_multipart(body, content_type):
        name = given.partition("[")[0]  # as clients spell lists and objects
        if name == "file":
            files.append(part.data)
        elif part.data:
            try:
                value = part.data.decode()
            except UnicodeDecodeError:
                raise BadField(name, f'expected {show(name)} as UTF-8 text: the recording goes in "file"') from None
            refuse_unsupported({name: value}, _UNSUPPORTED)
            if (name, value) != ("timestamp_granularities", "segment"):  # segments are always given
                fields[name] = value
    if len(files) != 1:
        raise BadField("file", f'expected one "file", got {len(files)}')
    return files[0], fields


TRANSCRIPTIONS_CODEC, TRANSLATIONS_CODEC = (
    Codec(partial(_decode, task), refuse) for task in ("transcribe", "translate")
)
