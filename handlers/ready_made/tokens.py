"""Tokenising for the ready-made handlers: through the backend, and no more of a text than can matter."""

from typing import Any
from weakref import WeakSet

from v2serve.batching.fast_paths import passes_check, require_same
from v2serve.envelopes.errors import InvalidRequest, Kind, V2Error
from v2serve.envelopes.limits import active_limits

_PROBE_TEXTS = ("What a lovely day.", "", "  Été, 猫 and\tA_B\n🙂 ", "Once upon a time, " * 8)
# A cut in a text changes only the tokens of the word that it splits, which has fewer than this.
_MARGIN_TOKENS = 128
_CHARACTERS_FOR_EACH_TOKEN = 8
# A tokenizer takes about a second, and 150 MB, for each million characters.
_BYTES_FOR_EACH_CHARACTER, _BYTES_FOR_EACH_OF_ONE_TEXT = 8, 64
_TEXTS_A_CALL = 128
_with_checked_backend: WeakSet[Any] = WeakSet()


def try_backend(tokenizer: Any) -> None:
    if hasattr(tokenizer, "backend_tokenizer") and passes_check("the tokenizer's backend", lambda: _check(tokenizer)):
        _with_checked_backend.add(tokenizer)


def tokenize(
    tokenizer: Any, texts: list[str], limit: int | None, truncate: bool, specials: bool = True, name: str = "text"
) -> list[list[int]]:
    """Token ids, at most `limit` a text: cut to that if `truncate`, else refused."""
    texts = shorten(tokenizer, texts, limit, name)
    ids: list[list[int]] = []
    enough = limit + 1 if limit and not truncate else limit  # one token more shows that a text is too long
    for start in range(0, len(texts), _TEXTS_A_CALL):
        ids += _encode(tokenizer, texts[start : start + _TEXTS_A_CALL], enough, specials)
    for index, row in enumerate(ids):
        if limit and len(row) > limit:
            raise InvalidRequest(f"input {name!r}: text {index} is longer than the model's {limit} tokens")
    return ids


def shorten(tokenizer: Any, texts: list[str], limit: int | None, name: str = "text") -> list[str]:
    """The texts, less what lies well past `limit` tokens: a tokenizer reads all before it truncates."""
    most, most_of_one = _max_characters(_BYTES_FOR_EACH_CHARACTER), _max_characters(_BYTES_FOR_EACH_OF_ONE_TEXT)
    enough = (limit or most) + _MARGIN_TOKENS
    first_size = enough * _CHARACTERS_FOR_EACH_TOKEN
    if sum(map(len, texts)) <= min(first_size, most_of_one):
        return texts
    total, kept = sum(min(len(text), first_size) for text in texts), []
    for text in texts:
        size = first_size
        while total <= most and size < len(text) and size <= most_of_one:
            part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
            if len(_encode(tokenizer, [part], enough)[0]) == enough:
                text = part
                break
            total += min(size * 4, len(text)) - size
            size *= 4
        if total > most or len(text) > most_of_one:
            raise V2Error(
                Kind.TOO_LARGE,
                f"input {name!r}: more than the limit of {most} characters would have to be tokenised, "
                f"or {most_of_one} of one text (both grow with --max-request-bytes)",
            )
        kept.append(text)
    return kept


def check_repeats(size: int, rows: int, what: str) -> None:
    """Limits a text that is sent once and then tokenised with every row, such as a query or a prompt."""
    most = _max_characters(_BYTES_FOR_EACH_CHARACTER)
    if size * rows > most:
        raise V2Error(
            Kind.TOO_LARGE,
            f"{what}, once for each of {rows} texts, comes to more than the limit of {most} characters "
            "(which grows with --max-request-bytes)",
        )


def _max_characters(bytes_for_each: int) -> int:
    return max(active_limits.get().request_bytes // bytes_for_each, 1 << 20)


def _encode(tokenizer: Any, texts: list[str], limit: int | None, specials: bool = True) -> list[list[int]]:
    encode = _by_backend if tokenizer in _with_checked_backend else _by_wrapper
    return encode(tokenizer, texts, limit, specials)


def _by_wrapper(tokenizer: Any, texts: list[str], limit: int | None, specials: bool = True) -> list[list[int]]:
    options = {"truncation": True, "max_length": limit} if limit else {}
    encoded = tokenizer(
        texts, add_special_tokens=specials, return_attention_mask=False, return_token_type_ids=False, **options
    )
    return list(encoded["input_ids"])


def _by_backend(tokenizer: Any, texts: list[str], limit: int | None, specials: bool = True) -> list[list[int]]:
    """transformers' wrapper costs several times as much as tokenising a short text does."""
    backend = tokenizer.backend_tokenizer
    # The wrapper sets these for each of its own calls, so they may have changed.
    if limit:
        backend.enable_truncation(limit, direction=tokenizer.truncation_side)
    else:
        backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return [encoded.ids for encoded in backend.encode_batch_fast(texts, add_special_tokens=specials)]


def _check(tokenizer: Any) -> None:
    """A tokenizer's class may do more to a text than its backend does."""
    texts = [*_PROBE_TEXTS, *(f"a {special} b" for special in tokenizer.all_special_tokens[:16])]
    for limit in (None, 12):
        require_same(_by_backend(tokenizer, texts, limit), _by_wrapper(tokenizer, texts, limit))
