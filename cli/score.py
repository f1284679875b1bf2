"""`v2serve score`."""


def score() -> None:
    """Run a model over every row of a table, with no server."""
    raise NotImplementedError
