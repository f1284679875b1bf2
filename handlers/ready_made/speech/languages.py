"""Reads a language as clients name it: `de`, `de-CH`, `de_DE`, `German` or `auto`."""

import re
from collections.abc import Sequence

from v2serve.envelopes.errors import InvalidRequest, show
from v2serve.handlers.ready_made.pretrained import require

# Whisper's codes for the last three are not the ones that browsers and phones send.
_CODES: dict[str, str] = {
    **require("transformers.models.whisper.tokenization_whisper", "speech").TO_LANGUAGE_CODE,
    "nb": "no",
    "jv": "jw",
    "fil": "tl",
}


def language_code(given: str | None, known: Sequence[str] | None = None) -> str | None:
    """Returns None where the language is left to the model."""
    name = re.split("[-_]", (given or "").strip().lower(), maxsplit=1)[0]
    if not (given or "").strip() or name == "auto":
        return None
    code = _CODES.get(name, name)
    if known is not None and code not in known:
        raise InvalidRequest(f"parameter 'language': expected one of {' '.join(known)}, or auto, got {show(given)}")
    if not re.fullmatch("[a-z]{2,3}", code):
        raise InvalidRequest(f"parameter 'language': expected a code such as en or en-US, got {show(given)}")
    return code
