"""`make bench-gpu`: the module and embedding handlers through the envelope, with random weights and no server.

Each is compared with one request at a time, and with the bare batched forward on tensors already on the device.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from v2serve.envelopes import KServeV2Envelope
from v2serve.envelopes.client import encode_request
from v2serve.envelopes.codecs import rest
from v2serve.envelopes.outputs import to_tensor
from v2serve.handlers import Handler
from v2serve.handlers.ready_made.module import ModuleHandler

from .workloads import WORDS, texts

Case = tuple[type[Handler], list[np.ndarray], Callable[[], torch.Tensor]]


class Encoder(torch.nn.Module):
    """ViT-B/16."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 768, 16, 16)
        self.positions = torch.nn.Parameter(torch.randn(196, 768) / 50)
        layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = torch.nn.TransformerEncoder(layer, layers, torch.nn.LayerNorm(768), enable_nested_tensor=False)
        self.head = torch.nn.Linear(768, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.patches(x).flatten(2).transpose(1, 2) + self.positions).mean(1))


def module_case(folder: Path, device: torch.device, options: argparse.Namespace) -> Case:
    model, images = Encoder(options.layers or 12).eval(), torch.rand(options.window, 3, 224, 224)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim("rows", max=1024)},))
    torch.export.save(program, folder / "model.pt2")
    model, on_device = model.to(device), images.to(device)
    return ModuleHandler, list(images.numpy()[:, None]), lambda: model(on_device)


def embedding_case(folder: Path, device: torch.device, options: argparse.Namespace) -> Case:
    """The shape of all-MiniLM-L6-v2."""
    import transformers

    from v2serve.handlers.ready_made.embedding import EmbeddingHandler

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(vocabulary)}, model_max_length=256)
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=options.layers or 6, intermediate_size=1536)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = texts(options.window)
    encoded = tokenizer(rows, padding=True, return_tensors="pt").to(device)
    model, mask = model.to(device), encoded["attention_mask"].unsqueeze(-1)
    return (
        EmbeddingHandler,
        [np.array([row], object) for row in rows],
        lambda: (model(**encoded)[0] * mask).sum(1) / mask.sum(1),
    )


def rate(run: Callable[[], object], rows: int, seconds: float) -> float:
    for _ in range(2):
        run()
    started, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() - started < seconds:
        run()
        passes += 1
    return passes * rows / (time.perf_counter() - started)


def measure(build: Callable[..., Case], folder: Path, options: argparse.Namespace) -> None:
    device = torch.device(options.device)
    on_cuda = device.type == "cuda"
    handler_class, rows, forward = build(folder, device, options)
    bodies, headers = zip(*(encode_request([to_tensor("x", row)]) for row in rows), strict=True)
    graphs = {"cuda_graphs": True, "buckets": sorted({1, 2, 4, 8, 16, options.window})}
    for precision, batching in [("fp32", {}), *([("fp16", {}), ("fp16", graphs)] if on_cuda else [])]:

        @torch.inference_mode()
        @torch.autocast(device.type, torch.float16, enabled=precision == "fp16")
        def bare() -> torch.Tensor:
            return forward().float().cpu()

        settings = {"precision": precision, "batching": batching}
        context = SimpleNamespace(
            system_properties={"model_dir": folder, "gpu_id": 0 if on_cuda else None}, model_yaml_config=settings
        )
        handler = handler_class()
        handler.initialize(context)
        envelope = KServeV2Envelope(handler.handle)

        def in_windows(size: int, envelope: KServeV2Envelope = envelope, context: object = context) -> list[object]:
            starts = range(0, len(rows), size)
            return [
                reply
                for n in starts
                for reply in envelope.answer(bodies[n : n + size], headers[n : n + size], context)[0]
            ]

        rates = [
            rate(run, len(rows), options.seconds)
            for run in (lambda: in_windows(1), lambda: in_windows(len(rows)), bare)
        ]
        answers = [next(iter(rest.decode_reply(r.body, r.json_length)[0].values())).data for r in in_windows(len(rows))]
        np.testing.assert_allclose(np.concatenate(answers), bare(), atol=1e-3 if precision == "fp32" else 5e-2)
        alone, batched, limit = rates
        name = f"{build.__name__.removesuffix('_case')}, {precision}{', graphs' * bool(batching)}"
        print(
            f"| {name} | {alone:.0f} | {batched:.0f} | {limit:.0f} | {batched / alone:.1f} | {batched / limit:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda", choices=("cuda", "cpu"), help="cpu only shows that the script works"
    )
    parser.add_argument("--window", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--layers", type=int, help="fewer than the real architectures have, for a quick run")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, requests a second\n")
    print("| Handler | One at a time | Batched | Bare forward | Gain | Share of bare |\n" + "| --- " * 6 + "|")
    for build in (module_case, embedding_case):
        if build is embedding_case and not importlib.util.find_spec("transformers"):
            sys.exit("the embedding handler needs transformers")
        with tempfile.TemporaryDirectory() as folder:
            measure(build, Path(folder), options)


if __name__ == "__main__":
    main()
