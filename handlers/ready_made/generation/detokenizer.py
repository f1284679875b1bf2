"""Turns tokens into text one at a time, as the tokenizer would decode the prompt and its continuation together.

tokenizers' `DecodeStream` does not suffice: it never gives out a real U+FFFD at the end of a text.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from v2serve.batching.fast_paths import passes_check, require_same

_UNFINISHED = "\ufffd"
# Byte-level and SentencePiece vocabularies spell a real U+FFFD in these ways.
_SPELT_OUT = (_UNFINISHED, "\xef\xbf\xbd", "<0xEF><0xBF><0xBD>")
# A token's text depends on no more than a few before it, and a character takes at most four.
_CONTEXT_TOKENS, _CHARACTER_TOKENS = 4, 4
# Tidying takes away a space that lies within this many characters of the end, as in " n ' t".
_TIDY_REACH = 6
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}
        self.specials: dict[int, str] = {token: tokenizer.convert_ids_to_tokens(token) for token in special}
        self.special_ids = special
        self.decode: Callable[[Sequence[int]], str] = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        probe = tokenizer("Well , it 's 猫 .\n a", add_special_tokens=False)["input_ids"]
        self.tidy: Callable[[str], str] | None = None
        if tokenizer.decode(probe) != self.decode(probe):
            self.tidy = tokenizer.clean_up_tokenization
        if hasattr(tokenizer, "backend_tokenizer"):
            fast = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
            if passes_check("the tokenizer's own decoder", lambda: require_same(fast(probe), self.decode(probe))):
                self.decode = fast
        self._word = [token for token in probe if token not in self.specials][:1]

    def text_of(self, token: int) -> str:
        """The token's text in the middle of a sentence, where it keeps its leading space."""
        return self.specials.get(token) or self.decode([*self._word, token]).removeprefix(self.decode(self._word))

    def split_bytes(self, token: int, text: str) -> list[int] | None:
        """The token's bytes, if its `text` holds only a part of some character."""
        if _UNFINISHED not in text:
            return None
        piece = self._tokenizer.convert_ids_to_tokens(token)
        one_byte = _BYTE_TOKEN.fullmatch(piece)
        if one_byte:
            return [int(one_byte[1], 16)]
        return [_BYTE_OF[letter] for letter in piece] if _BYTE_OF.keys() >= set(piece) else None

    def end_with_a_real_replacement(self, tokens: list[int]) -> bool:
        return "".join(filter(None, self._tokenizer.convert_ids_to_tokens(tokens))).endswith(_SPELT_OUT)


class Detokenizer:
    """Holds back an unfinished character, and whatever may be the start of a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str],
        hidden: set[int] | None = None,
        tidies: bool = True,
    ) -> None:
        """`hidden` has the special tokens that are left out of the text. By default that is all of them."""
        self.has_stopped = False
        self._hidden = vocabulary.special_ids if hidden is None else hidden & vocabulary.special_ids
        self._tidy = vocabulary.tidy if tidies else None
        self._vocabulary = vocabulary
        recent = (token for token in reversed(prompt) if token not in vocabulary.specials)
        self._known = list(islice(recent, _CONTEXT_TOKENS + _CHARACTER_TOKENS))[::-1]
        while len(self._known) > _CONTEXT_TOKENS and vocabulary.decode(self._known).startswith(_UNFINISHED):
            del self._known[0]
        self._known_text = vocabulary.decode(self._known).rstrip(_UNFINISHED)
        self._pending: list[int] = []
        self._whole = self._partial = ""
        """The text of the known tokens after the prompt, and as much of the pending ones' as is complete."""
        self._specials: list[tuple[int, str]] = []
        """Each special token comes with the length of the text before it."""
        self._given = 0
        self._stops = stops
        self._special_stops = [stop for stop in stops if any(name in stop for name in vocabulary.specials.values())]

    def add(self, token: int, is_last: bool) -> str:
        """Returns the text that has become certain."""
        if token not in self._hidden:
            self._read(token)
        elif self._special_stops:
            self._specials.append((len(self._tidied()), self._vocabulary.specials[token]))
        text = self._tidied()
        found, held = search(text, self._stops, self._given) if self._stops else (None, len(text))
        if self._special_stops:
            found_too, held_too = self._search_with_specials(text)
            found, held = min((at for at in (found, found_too) if at is not None), default=None), min(held, held_too)
        self.has_stopped = found is not None
        if self._tidy:
            space = text.find(" ", max(0, len(text) - _TIDY_REACH))
            if space >= 0:
                held = min(held, search(text[:space], self._stops, self._given)[1])
        start = self._given
        if found is None:
            self._given = max(start, len(text) if is_last else held)
        else:
            self._given = found
        return text[start : self._given]

    def _tidied(self) -> str:
        text, tidy = self._whole + self._partial, self._tidy
        return tidy(text) if tidy else text

    def _read(self, token: int) -> None:
        decode, pending = self._vocabulary.decode, self._pending
        pending.append(token)
        both = decode(self._known + pending)
        # A stray byte makes SentencePiece give up on the whole characters before it too.
        text = both[len(self._known_text) :] if both.startswith(self._known_text) else decode(pending)
        if text.endswith(_UNFINISHED) and not self._vocabulary.end_with_a_real_replacement(pending):
            self._partial = text.rstrip(_UNFINISHED)
        elif text:
            self._whole, self._partial = self._whole + text, ""
            needs_context = decode(pending).startswith(_UNFINISHED) or not decode(pending).strip()
            context = self._known[-2 * _CHARACTER_TOKENS :] if needs_context else []
            self._known, self._pending = context + pending, []
            while len(self._known) > len(pending) and decode(self._known).startswith(_UNFINISHED):
                del self._known[0]
            self._known_text = decode(self._known)

    def _search_with_specials(self, text: str) -> tuple[int | None, int]:
        pieces, places, start = [], [], self._given
        for place, special in self._specials:
            if place >= self._given:
                pieces += [text[start:place], special]
                places += [*range(start, place), *[place] * len(special)]
                start = place
        places += range(start, len(text) + 1)
        found, held = search("".join(pieces) + text[start:], self._special_stops, 0)
        return None if found is None else places[found], places[held]


def search(text: str, stops: Sequence[str], start: int) -> tuple[int | None, int]:
    """Where the first stop string begins, and where one may be beginning. Neither is before `start`."""
    found = min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)
    begins = (at for at in range(start, len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return found, next(begins, len(text))
