"""Counts on from where its session stopped, one chunk at a time."""

import time

from v2serve.handlers import Handler, Spec


class Ticking(Handler):
    sessions = True
    inputs = {"n": Spec("INT64", [-1])}
    batching = {"max_wait": 1}

    def forward(self, batch):
        for step in range(1 << 62):
            time.sleep(0.002)
            batch.done |= batch["n"] <= step
            for state, is_done in zip(batch.states, batch.done, strict=True):
                state["count"] = state.get("count", 0) + int(not is_done)
            yield {"count": [[state["count"]] for state in batch.states]}
