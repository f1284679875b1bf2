"""A server's memory, with shared pages counted once: eight tiny models, and a large one with one worker and two."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import torch
import transformers

from devtools.ports import free_ports
from v2serve.common.sizes import megabytes

from .servers import pack, start_v2serve
from .tables import table

_TINY_MODELS = 8
_KINDS = ("handler", "pt2", "bert")
_HANDLER = """import torch
from v2serve.handlers import Handler, Spec

class Tiny(Handler):
    inputs = {"input": Spec("FP32", [-1, 48])}

    def load(self):
        self.layer = torch.nn.Linear(48, 48)

    def forward(self, batch):
        return {"y": self.layer(batch["input"])}
"""


def tiny_recipe(kind: str, folder: Path) -> dict[str, str]:
    """Each has about 10 kB of weights."""
    if kind == "handler":
        (folder / "tiny.py").write_text(_HANDLER)
        return {"handler": str(folder / "tiny.py")}
    if kind == "pt2":
        rows = {"input": {0: torch.export.Dim("rows")}}
        program = torch.export.export(torch.nn.Linear(48, 48), (torch.ones(2, 48),), dynamic_shapes=rows)
        torch.export.save(program, folder / "tiny.pt2")
        return {"handler": "module", "model": str(folder / "tiny.pt2")}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "day"]
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(words), **sizes)
    transformers.BertModel(config).save_pretrained(folder / "bert")
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder / "bert")
    return {"handler": "embedding", "model": str(folder / "bert")}


def request_for(kind: str) -> bytes:
    texts = [" ".join(["A sentence of a few words."] * count) for count in (1, 2, 4, 8)]
    tensor = {"name": "text", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    if kind != "bert":
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, 48], "data": [0.5] * 48}
    return json.dumps({"inputs": [tensor]}).encode()


def measure(folder: Path, names: list[str], body: bytes, requests: int, *flags: str) -> tuple[int, int]:
    """Returns the bytes and the number of processes, once each model has answered so many requests."""
    ports = free_ports(3)
    tree = start_v2serve(folder / "store", ports, folder, more=flags)
    try:
        tree.wait_for_banner()

        def ask(name: str) -> None:
            with urlopen(f"http://127.0.0.1:{ports[0]}/v2/models/{name}/infer", body, timeout=120) as reply:
                assert json.load(reply)["outputs"]

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(ask, sorted(names * requests)))
        return tree.memory(), len(tree.members())
    finally:
        tree.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="*", choices=_KINDS, default=_KINDS, help="of tiny models")
    parser.add_argument("--large", default="sentence-transformers/all-mpnet-base-v2", help="empty to leave it out")
    parser.add_argument("--requests", type=int, default=64, help="for each model")
    options = parser.parse_args()
    rows = []
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            folder, names = Path(scratch), [f"m{number}" for number in range(_TINY_MODELS)]
            recipe = tiny_recipe(kind, folder)
            for name in names:
                pack(folder, {}, name=name, **recipe)
            memory, processes = measure(folder, names, request_for(kind), options.requests)
            rows.append([f"Eight tiny models ({kind}), default workers", str(processes), megabytes(memory)])
    if options.large:
        body = request_for("bert")
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            pack(folder, {}, handler="embedding", model=options.large)
            one, two = (measure(folder, ["model"], body, options.requests, f"--workers={n}") for n in (1, 2))
        rows.append([f"{options.large}, one worker", str(one[1]), megabytes(one[0])])
        rows.append(["The same, two workers", str(two[1]), f"{megabytes(two[0])} ({two[0] / one[0] - 1:+.0%})"])
    print(table(["Server", "Processes", "Memory"], rows))


if __name__ == "__main__":
    main()
