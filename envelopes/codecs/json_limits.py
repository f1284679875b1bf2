"""Counts what JSON text would become, before any object is made of it. Only a large text needs counting."""

import re

from v2serve.envelopes.limits import RequestLimits

_STRING = re.compile(rb'"[^"]*+"')
_SPELT_FLOATS = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


def check_counts(text: bytes, limits: RequestLimits, most_lists: int) -> None:
    if len(text) <= min(limits.fields, most_lists):
        return
    if b"\\" in text:  # now each quote opens or closes a string
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if text.count(b'"') > 2 * limits.fields:
        for number in _SPELT_FLOATS:
            text = text.replace(number, b"")
        if text.count(b'"') > 2 * limits.fields:
            raise limits.too_many_strings()
    if text.count(b"{") > limits.fields or text.count(b"[") > most_lists:
        text = _STRING.sub(b"", text)  # brackets in a text are only text
        if text.count(b"{") > limits.fields:
            raise limits.too_many_strings()
        if text.count(b"[") > most_lists:
            raise limits.too_many_lists(most_lists)
