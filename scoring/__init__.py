"""`v2serve score`: a table through a model, with no server, on this machine or on Ray."""

from importlib.util import find_spec

if not find_spec("pyarrow"):
    raise ImportError("scoring needs pyarrow: install v2serve's 'score' extra (in a clone: pip install '.[score]')")

from .errors import ScoreError
from .scorer import Scorer

__all__ = ["ScoreError", "Scorer"]
