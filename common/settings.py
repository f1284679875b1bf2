"""Reads the values and the batching section of a model's YAML, which both `pack` and the worker check."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "auto")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_BUCKETS = {"buckets": "row counts, like [1, 8, 32]", "length_buckets": "lengths, like [32, 128, 512]"}


def whole_number(value: object) -> int | None:
    """Reads a number as people type it: 32, "32", 32.0 or 1e3. Returns None for any other value."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


def whole_numbers(value: object) -> list[int] | None:
    """Reads a list of whole numbers, a single one, or text with commas. Returns None for any other value."""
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
    """The limit for ragged inputs: rows times the longest row, or the sum of the lengths if rows are packed."""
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
                sizes = whole_numbers(value)
                if sizes is None or min(sizes, default=1) < 1:
                    raise ValueError(f"batching.{key}: expected a list of {_BUCKETS[key]}, got {value!r}")
                values[key] = tuple(sorted(set(sizes)))
            elif key in ("cuda_graphs", "retry", "interleave", "check"):
                values[key] = truth(value)
                if values[key] is None:
                    raise ValueError(f"batching.{key}: expected true or false, got {value!r}")
            else:
                values[key] = whole_number(value)
                if values[key] is None or values[key] < 1:
                    raise ValueError(f"batching.{key}: expected a whole number of at least 1, got {value!r}")
        if values.get("buckets"):
            largest = values["buckets"][-1]
            if values.setdefault("max_rows", largest) < largest:
                raise ValueError(f"batching.buckets: {largest} is above max_rows, {values['max_rows']}")
        elif values.get("cuda_graphs"):
            raise ValueError("batching.cuda_graphs: needs buckets, like [1, 8, 32], as there is a graph for each")
        return cls(**values)

    def within(self, accepted: Sequence[int]) -> "BatchLimits":
        """Returns the limits for a model that takes only the `accepted` row counts, which ascend."""
        usable = [size for size in accepted if size <= self.max_rows] or [accepted[0]]
        if self.buckets:
            usable = sorted({next((size for size in usable if size >= least), usable[-1]) for least in self.buckets})
        takes_any = not self.buckets and len(usable) == usable[-1]
        return replace(self, max_rows=usable[-1], buckets=() if takes_any else tuple(usable))


@dataclass(frozen=True)
class SessionLimits:
    most: int = 4096
    idle_seconds: float = 60
    life_seconds: float = math.inf
    most_waiting: int = 0
    """How many requests of one session may wait for their turn. With 0, only the model's queue limits them."""
    keeps_idle: bool = False
    """Whether an idle session expires only once its place is needed, as the handler holds on to its state anyway."""

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "SessionLimits":
        """Reads TorchServe's four keys, where 0 leaves the default."""

        def count(key: str) -> int:
            number = whole_number(settings.get(key) or 0)
            if number is None or number < 0:
                raise ValueError(f"{key}: expected a whole number, got {settings[key]!r}")
            return number

        return cls(
            most=count("maxNumSequence") or cls.most,
            idle_seconds=count("sequenceMaxIdleMSec") / 1000 or cls.idle_seconds,
            life_seconds=count("sequenceTimeoutMSec") / 1000 or cls.life_seconds,
            most_waiting=count("maxSequenceJobQueueSize"),
        )

    def for_stock_handler(self, places: int) -> "SessionLimits":
        """As in TorchServe, there are at least as many sessions as `places` in the workers' batches."""
        return replace(self, most=max(self.most, places), keeps_idle=True)


@dataclass(frozen=True)
class Unloading:
    is_kept: bool = False
    idle_seconds: float = math.inf

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Unloading":
        """Reads `keepLoaded` and `idleTimeout`, where 0 means never."""
        is_kept, given, seconds = switch(settings, "keepLoaded"), settings.get("idleTimeout"), math.nan
        with suppress(ValueError):
            seconds = 0 if given is None else float(str(given))
        if not 0 <= seconds < math.inf:
            raise ValueError(f"idleTimeout: expected a number of seconds, like 300, got {given!r}")
        if is_kept and seconds:
            raise ValueError("keepLoaded and idleTimeout contradict each other: remove one")
        return cls(is_kept, seconds or math.inf)


def max_wait_in(settings: Mapping[str, Any]) -> int:
    """A stock handler's YAML may use the key `batching` for something else."""
    section = settings.get("batching")
    given = whole_number(section.get("max_wait")) if isinstance(section, dict) else None
    return given or BatchLimits.max_wait


def switch(settings: Mapping[str, Any], key: str) -> bool:
    value = settings.get(key)
    flag = False if value is None else truth(value)
    if flag is None:
        raise ValueError(f"{key}: expected true or false, got {value!r}")
    return flag


def retry_setting(settings: Mapping[str, Any]) -> bool | None:
    """Returns the YAML's `retry`, which may stand at the top or under `batching`, or None if it is not set."""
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
