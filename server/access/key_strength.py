"""Tells a key from a heading, a placeholder or a pattern that anyone would guess.

TorchServe's tokens are 8 random characters, of which some happen to be all letters. So a line of that length is weak
only for reasons that fewer than one token in a million meets.
"""

import re
import string

MIN_LENGTH = 8
_PASSPHRASE_LENGTH = 24
_LONG_KEY_LENGTH = 32

_SECRET = "(?:key|token|secret|password|passwd|passphrase|passcode|credential)s?"
_COMMON = (
    f"(?:{_SECRET}|api|access|admin|administrator|auth|authorization|bearer|change|client|comment|created|customer|"
    "default|demo|dummy|example|expires|here|id|iloveyou|inference|insert|letmein|management|me|my|name|none|null|"
    "owner|pass|passw0rd|p@ssw0rd|placeholder|private|public|qwerty|redacted|replace|required|root|sample|server|"
    "service|string|super|test|testing|this|todo|torchserve|user|v2serve|value|welcome|your)"
)
_IS_COMMON = re.compile(rf"[\W_]*(?:{_COMMON}[\W_]*){{1,8}}|(?:api[-_]?)?{_COMMON}[-_]?\d{{1,5}}\W?", re.I).fullmatch
_IS_SECRET = re.compile(_SECRET, re.I).fullmatch
_IS_WORD = re.compile("[a-z]{1,15}|[A-Z]{1,15}|[A-Z][a-z]{1,14}").fullmatch
_IS_REPEATED = re.compile(r"(.+?)\1+").fullmatch
_RUNS = (
    string.digits * 4,
    string.ascii_lowercase,
    "qwertyuiopasdfghjklzxcvbnm",
    "!@#$%^&*()",
    "abcd1234abcd",
    "1q2w3e4r5t",
)


def weakness(key: str) -> str:
    """Says why the key is too weak, without quoting it. Returns "" for a good key."""
    if len(key) < MIN_LENGTH:
        return f"it has fewer than {MIN_LENGTH} characters"
    if _IS_COMMON(key) or _is_plain_words(key):
        return "it reads as a heading or as plain words"
    if _is_pattern(key):
        return "it is a simple pattern"
    return ""


def _is_plain_words(key: str) -> bool:
    parts = re.findall("[A-Za-z0-9]+", key)
    if not all(map(_IS_WORD, parts)):
        return False
    has_a_long_word = any(len(part) > 3 for part in parts)  # A password manager's keys have many separators.
    return any(map(_IS_SECRET, parts)) or (has_a_long_word and MIN_LENGTH < len(key) < _PASSPHRASE_LENGTH)


def _is_pattern(key: str) -> bool:
    if len(set(key)) < (3 if len(key) == MIN_LENGTH else 4):
        return True
    if len(key) < _LONG_KEY_LENGTH and _IS_REPEATED(key):
        return True
    return any(key.lower() in run or key.lower() in run[::-1] for run in _RUNS)
