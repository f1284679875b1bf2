"""What a `Worker` and its process say to each other. Tables travel in Arrow's stream format."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from v2serve.archives.reader import UnpackedModel

from .columns import Feeds, Task


@dataclass(frozen=True)
class Placement:
    gpu_id: int | None = None
    threads: int | None = None
    """None leaves it to torch."""


class Load(NamedTuple):
    model: UnpackedModel
    task: Task
    table_columns: list[str]
    placement: Placement


class Loaded(NamedTuple):
    feeds: Feeds
    may_retry: bool


class Score(NamedTuple):
    table: bytes
    schema: pa.Schema | None


class Answered(NamedTuple):
    table: bytes
    truncated: int
    seconds: float


class Refused(NamedTuple):
    reason: str
