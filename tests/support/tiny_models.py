"""Small models with random weights, where no result needs to mean anything."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

RESNET = "microsoft/resnet-50"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def tiny_bert(folder, head, **config):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = getattr(transformers, head)(transformers.BertConfig(**sizes, initializer_range=0.5, **config)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_causal(folder, architecture):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    shared = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2}
    shared |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    own = {
        "Mamba": {"state_size": 4, "initializer_range": 0.5, "tie_word_embeddings": False},
        "Rwkv": {},
        "GPT2": {"n_head": 2, "n_positions": 32, "initializer_range": 0.5},
    }[architecture]
    transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{architecture}Config")(**shared, **own)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_resnet(folder, **processing):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], **labels(*"abcdef"))
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained(RESNET, **processing).save_pretrained(folder)
    return str(folder)


def picture(width, height, seed):
    blobs = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def labels(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
