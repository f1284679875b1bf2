"""The error that stops a run. A row's failure is no exception: it is a value in the `error` column."""


class ScoreError(Exception):
    """The run cannot go on. The message names the cause and the cure."""
