"""Each process of the counted server imports this at its start. SIGUSR1 starts the count, and SIGUSR2 writes it."""

import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

# Tracing slows the server down. Its clocks are slowed more, so that its slices of 2 ms end where they would untraced.
SLOWDOWN = 1000
FOLDER = Path(os.environ["BYTECODES_FOLDER"])
counts = Counter()


def trace(frame, event, argument):
    frame.f_trace_opcodes, frame.f_trace_lines = True, False
    if event == "opcode":
        counts[frame.f_code] += 1
    return trace


def start(number, frame):
    while frame:
        frame.f_trace, frame.f_trace_opcodes = trace, True
        frame = frame.f_back
    (FOLDER / f"{os.getpid()}.started").touch()
    sys.settrace(trace)


def write(number, frame):
    sys.settrace(None)
    named = Counter()
    for code, count in counts.items():
        if code.co_filename != __file__:
            named[f"{'/'.join(Path(code.co_filename).parts[-2:])}:{code.co_qualname}"] += count
    counts.clear()
    draft = FOLDER / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(named))
    draft.replace(draft.with_suffix(".json"))


def slowed(clock):
    return lambda: clock() / SLOWDOWN


time.perf_counter, time.monotonic = slowed(time.perf_counter), slowed(time.monotonic)
signal.signal(signal.SIGUSR1, start)
signal.signal(signal.SIGUSR2, write)
