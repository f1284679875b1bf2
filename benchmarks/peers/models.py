"""The workloads' models in plain torch. Every peer runs these, and every answer is checked against them."""

import os

import numpy as np
import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def build_module(workload):
    torch.manual_seed(0)
    nn = torch.nn
    if workload == "mlp":
        return nn.Sequential(
            nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
        ).eval()
    if workload == "link":  # Its output can be its input, so two of it make a chain.
        return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)).eval()
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(3 * 8 * 8, 1000)).eval()


def load(workload=None):
    """Returns a function from a batch, as an array, to its result."""
    workload = workload or os.environ["WORKLOAD"]
    if workload != "embed":
        module = build_module(workload)
        return torch.inference_mode()(lambda rows: module(torch.from_numpy(np.asarray(rows, np.float32))).numpy())

    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    @torch.inference_mode()
    def embed(texts):
        texts = [text.decode() if isinstance(text, bytes) else str(text) for text in np.ravel(texts)]
        encoded = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        mask = encoded["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize((model(**encoded).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()

    return embed
