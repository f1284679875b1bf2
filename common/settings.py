"""The batching settings of a model's YAML. They live here because both `pack` and the worker check them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

PRECISIONS = ("fp32", "fp16", "bf16", "auto")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_BUCKETS = {"buckets": "row counts, like [1, 8, 32]", "length_buckets": "lengths, like [32, 128, 512]"}


def whole_number(value: object) -> int | None:
    """As people type one: 32, "32", 32.0 or 1e3. None if it is not one."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


def whole_numbers(value: object) -> list[int] | None:
    """Likewise a list, which may be one number, or text with commas."""
    items = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value
    numbers = [whole_number(item) for item in (items if isinstance(items, list | tuple) else [items])]
    return None if None in numbers else [number for number in numbers if number is not None]


def truth(value: object) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


def word(value: object) -> str:
    return str(value).strip().lower()


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int = 512
    max_tokens: int = 16384
    """Where inputs are ragged: rows times the longest row, or if they are packed, the sum of their lengths."""
    buckets: tuple[int, ...] = ()
    forward_cost: int | None = None
    """What one more forward costs, in tokens. None leaves it to the device."""
    cuda_graphs: bool = False
    retry: bool = True
    length_buckets: tuple[int, ...] = ()
    interleave: bool = True
    """Whether several forwards that yield may be open at once."""
    check: bool = True
    """Whether a model that answers differently alone and in a batch gets a forward for each request."""
    max_wait: int = 30
    """Seconds after which a request that open streams keep from running gets a 503."""

    @classmethod
    def parse(cls, section: object) -> "BatchLimits":
        if not isinstance(section, Mapping):
            raise ValueError(f"batching: expected a section of keys and values, got {section!r}")
        refuse_unknown_keys("batching", section, [field.name for field in fields(cls)])
        values: dict[str, Any] = {key: value for key, value in section.items() if value is not None}
        for key, value in values.items():
            if key in _BUCKETS:
                if (sizes := whole_numbers(value)) is None or min(sizes, default=1) < 1:
                    raise ValueError(f"batching.{key}: expected a list of {_BUCKETS[key]}, got {value!r}")
                values[key] = tuple(sorted(set(sizes)))
            elif key in ("cuda_graphs", "retry", "interleave", "check"):
                if (flag := truth(value)) is None:
                    raise ValueError(f"batching.{key}: expected true or false, got {value!r}")
                values[key] = flag
            elif (number := whole_number(value)) is None or number < 1:
                raise ValueError(f"batching.{key}: expected a whole number of at least 1, got {value!r}")
            else:
                values[key] = number
        if values.get("buckets"):
            largest = values["buckets"][-1]
            if values.setdefault("max_rows", largest) < largest:
                raise ValueError(f"batching.buckets: {largest} is above max_rows, {values['max_rows']}")
        elif values.get("cuda_graphs"):
            raise ValueError("batching.cuda_graphs: needs buckets, like [1, 8, 32], as there is a graph for each")
        return cls(**values)

    def within(self, accepted: Sequence[int]) -> "BatchLimits":
        """For a model that takes only these row counts, which ascend."""
        usable = [size for size in accepted if size <= self.max_rows] or [accepted[0]]
        if self.buckets:
            usable = sorted({next((size for size in usable if size >= own), usable[-1]) for own in self.buckets})
        takes_any = not self.buckets and len(usable) == usable[-1]
        return replace(self, max_rows=usable[-1], buckets=() if takes_any else tuple(usable))


def retry_setting(settings: Mapping[str, Any]) -> bool | None:
    """The YAML's `retry`, which may stand at the top or under `batching`. None if it is in neither place."""
    batching = settings.get("batching")
    given = [settings.get("retry"), batching.get("retry") if isinstance(batching, Mapping) else None]
    flags = {truth(value) for value in given if value is not None}
    if None in flags or len(flags) > 1:
        raise ValueError(f"retry: expected true or false, once, got {[value for value in given if value is not None]}")
    return flags.pop() if flags else None


def refuse_unknown_keys(section: str, given: Iterable[object], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            close = closest(str(key), known)
            hint = f"did you mean {close!r}?" if close else f"known keys are {', '.join(known) or 'none'}"
            raise ValueError(f"{section}: unknown key {key!r}; {hint}")


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None
