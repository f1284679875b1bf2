"""`make bench-decode`: a JSON image through our decoder, and through TorchServe's JSON parse and stock envelope."""

import json
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
from ts.torch_handler.request_envelope.kservev2 import KServev2Envelope

from v2serve.envelopes.codecs.v2 import rest

ROUNDS = 15


def stock(body: bytes) -> object:
    envelope = KServev2Envelope(None)
    envelope.context = SimpleNamespace()
    return envelope.parse_input([{"body": json.loads(body.decode())}])[0]["data"]


def ours(body: bytes) -> object:
    return rest.decode_request(body)["x"]


def _peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def added_memory(decode: Callable[[bytes], object], body: bytes) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = _peak_bytes()
    decode(body)
    return _peak_bytes() - before


def main() -> None:
    print("| Shape | Data | Body MB | Stock ms | Ours ms | Ratio | Stock MB | Ours MB |\n" + "| --- " * 8 + "|")
    for images in (1, 10):
        values = np.random.default_rng(0).random((images, 3, 224, 224), np.float32)
        for form, data in (("flat", values.reshape(-1)), ("nested", values)):
            entry = {"name": "x", "datatype": "FP32", "shape": values.shape, "data": data.tolist()}
            body = json.dumps({"inputs": [entry]}).encode()
            del entry
            times: dict[Callable[[bytes], object], list[float]] = {stock: [], ours: []}
            for _ in range(ROUNDS):
                for decode, taken in times.items():
                    started = time.perf_counter()
                    decoded = decode(body)
                    taken.append(time.perf_counter() - started)
                    np.testing.assert_array_equal(decoded, values)
            slow, fast = (1e3 * median(taken) for taken in times.values())
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
                memory = [f"{fresh.submit(added_memory, decode, body).result() / 1e6:.0f}" for decode in times]
            figures = [f"{len(body) / 1e6:.1f}", f"{slow:.0f}", f"{fast:.1f}", f"{slow / fast:.1f}", *memory]
            print(f"| {'x'.join(map(str, values.shape))} | {form} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
