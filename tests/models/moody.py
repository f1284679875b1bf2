"""Counts, but requests with different moods cannot share a step."""

import counting

from v2serve.handlers import Param


class Moody(counting.Stepping):
    params = {**counting.Stepping.params, "mood": Param("")}
