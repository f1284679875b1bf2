"""The GPU check's three cases in plain transformers. Triton runs these, and our answers are checked against them."""

import io

import numpy as np
import torch
import transformers
from PIL import Image


class Plain:
    def __init__(self, case, folder, device, dtype):
        self.case, self.device, self.dtype = case, device, getattr(torch, dtype)
        if case == "texts":
            self.model = transformers.AutoModel.from_pretrained(folder, dtype=dtype, add_pooling_layer=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        else:
            self.model = transformers.AutoModelForImageClassification.from_pretrained(folder, dtype=dtype)
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self.model.to(device)

    def prepare(self, rows):
        """Turns a batch of requests' rows into tensors on the device."""
        if self.case == "texts":
            texts = [text.decode() if isinstance(text, bytes) else text for text in np.ravel(rows)]
            return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        if self.case == "jpegs":
            images = [Image.open(io.BytesIO(file)).convert("RGB") for file in np.ravel(rows)]
            return self.processor(images, return_tensors="pt").pixel_values.to(self.device).to(self.dtype)
        return torch.from_numpy(rows).to(self.device).to(self.dtype)

    @torch.inference_mode()
    def forward(self, inputs):
        if self.case != "texts":
            return self.model(inputs).logits.float().softmax(-1).topk(5).values
        mask = inputs["attention_mask"].unsqueeze(-1)
        return (self.model(**inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1)

    def __call__(self, rows):
        return self.forward(self.prepare(rows)).cpu().numpy()
