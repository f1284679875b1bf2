"""A `handle` function for stock TorchServe, in the style of its BERT example: texts, or ids with a mask."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

loaded = {}


def handle(data, context):
    if data is None:
        folder = context.system_properties["model_dir"]
        loaded.update(
            tokenizer=AutoTokenizer.from_pretrained(folder),
            model=AutoModelForSequenceClassification.from_pretrained(folder),
        )
        return None
    if data[0]["name"] == "input_ids":
        ids, mask = (torch.tensor([item["data"]]) for item in data)
        return [loaded["model"](ids, mask).logits[0].tolist()]
    context.metrics.add_counter("Requests", len(data))
    texts = [[item["data"]] if isinstance(item["data"], str) else item["data"] for item in data]
    encoded = loaded["tokenizer"]([text for each in texts for text in each], padding=True, return_tensors="pt")
    logits = loaded["model"](encoded["input_ids"], encoded["attention_mask"]).logits.split(
        [len(each) for each in texts]
    )
    return [
        {
            "logits": each * context.request_parameters[index].get("scale", 1),
            "tenant": context.get_request_header(index, "X-Tenant") or "",
        }
        for index, each in enumerate(logits)
    ]
