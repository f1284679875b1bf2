"""Keeps one model process alive, and finds the row that kills it."""

import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

import pyarrow as pa

from .columns import ERROR, deserialize, serialize
from .errors import ScoreError
from .formats import CONTENT, PROBLEM
from .messages import Answered, Load, Loaded, Refused, Score

# Each crash costs a load, so the rows of a crash are cut into many pieces at once, and not halved.
_SPLIT_WAYS = 128
# Collections take a third of the time of importing torch, and find little.
_RUN_PROCESS = "import gc; gc.disable(); from v2serve.scoring.process import main; gc.freeze(); gc.enable(); main()"


@dataclass
class Scored:
    table: pa.Table
    """The rows' own columns, then the outputs, and last `error`."""
    schema: pa.Schema
    """The columns that were added."""
    truncated: int
    seconds: float
    """The time that the model's process took."""

    @property
    def errors(self) -> pa.ChunkedArray:
        return self.table.columns[-1].drop_null()


class _Crash(Exception):
    pass


class Worker:
    """The process starts to load at once. One thread at a time may call `score`, and any may call `close`."""

    def __init__(self, order: Load) -> None:
        self._order = order
        self._is_closed = False
        self._start()

    def score(self, table: pa.Table, schema: pa.Schema | None, max_crashes: int = sys.maxsize) -> Scored:
        """`schema` has the columns to add, once they are known. The run stops if the first `max_crashes` rows crash."""
        loaded = self._wait_until_loaded()
        needed = {PROBLEM, *(column for columns in loaded.feeds.values() for column in columns)}
        inputs = table.select([name for name in table.column_names if name in needed])
        # A forward that may not be repeated fails all its rows, so each row then runs alone from the start.
        pending = deque(_pieces(inputs, len(inputs) if loaded.may_retry else 1))
        is_first_try = loaded.may_retry
        answers, truncated, seconds, crashes = [], 0, 0.0, 0
        while pending:
            piece = pending.popleft()
            try:
                self._wait_until_loaded()
                answer: Answered = self._ask(Score(serialize(piece), schema))
                answers.append(deserialize(answer.table))
                truncated, seconds = truncated + answer.truncated, seconds + answer.seconds
            except _Crash as crash:
                self._start()
                if len(piece) > 1 or is_first_try:
                    pending.extendleft(reversed(_pieces(piece, -(-len(piece) // _SPLIT_WAYS))))
                else:
                    answers.append(pa.table({self._order.task.prefix + ERROR: [f"{crash} on this row"]}))
                    crashes += 1
                    if crashes == len(answers) >= max_crashes:
                        raise ScoreError(f"the first {crashes} rows all failed, so the run stops: {crash}") from None
            is_first_try = False
        return self._join(table, answers, schema, truncated, seconds)

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _join(
        self, table: pa.Table, answers: list[pa.Table], schema: pa.Schema | None, truncated: int, seconds: float
    ) -> Scored:
        task = self._order.task
        try:
            tables = [schema.empty_table(), *answers] if schema else answers
            added = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise ScoreError(f"the outputs differ in type between rows: declare them in `outputs`. {error}") from None
        error_column = task.prefix + ERROR
        added = added.select([*(name for name in added.column_names if name != error_column), error_column])
        task.check_clashes([name.removeprefix(task.prefix) for name in added.column_names], table.column_names)
        table = table.select([name for name in table.column_names if name not in (PROBLEM, CONTENT)])
        joined = pa.table([*table.columns, *added.columns], pa.schema([*table.schema, *added.schema]))
        return Scored(joined, added.schema, truncated, seconds)

    def _start(self) -> None:
        if self._is_closed:
            raise ScoreError("the model has been closed")
        self._connection, theirs = Pipe()
        environment = dict(os.environ)
        threads = self._order.placement.threads
        if threads:
            environment |= dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads))
        if threads == 1:
            environment["TOKENIZERS_PARALLELISM"] = "false"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _RUN_PROCESS, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C must not look like a crash
            )
        self._loaded: Loaded | None = None
        with suppress(ConnectionError):  # waiting for the reply will say why
            self._connection.send(self._order)

    def _wait_until_loaded(self) -> Loaded:
        """The made-up rows of the check of batching may kill a sound handler. The second load skips that check."""
        if self._loaded is None:
            try:
                self._loaded = self._ask(None)
            except _Crash:
                self._start()
                try:
                    self._loaded = self._ask(None)
                except _Crash as crash:
                    raise ScoreError(f"{crash} while it was loading") from None
        assert self._loaded is not None
        return self._loaded

    def _ask(self, message: Score | None) -> Any:
        try:
            if message:
                self._connection.send(message)
            while not self._connection.poll(1):
                if self._process.poll() is not None:  # a child of the handler's may hold the connection open
                    raise EOFError
            reply = self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._kill()
            self._connection.close()
            raise _Crash(_cause_of_death(self._process.returncode)) from None
        if isinstance(reply, Refused):
            raise ScoreError(reply.reason)
        return reply

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _pieces(table: pa.Table, rows: int) -> list[pa.Table]:
    return [table.slice(start, rows) for start in range(0, len(table), rows)]


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGALRM:
        return "the model ran past its responseTimeout or startupTimeout"
    if status < 0:
        return f"the model's process was ended by {signal.Signals(-status).name}"
    return f"the model's process exited with status {status}"
