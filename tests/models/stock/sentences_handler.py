"""A transformers handler for stock TorchServe's `/predictions`, built on its BaseHandler."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer
from ts.torch_handler.base_handler import BaseHandler


class Sentences(BaseHandler):
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder)
        self.initialized = True

    def preprocess(self, data):
        texts = [row.get("data") or row.get("body") for row in data]
        return self.tokenizer(
            [item if isinstance(item, str) else item.decode() for item in texts], padding=True, return_tensors="pt"
        )

    def inference(self, encoded):
        return self.model(encoded["input_ids"], encoded["attention_mask"]).logits

    def postprocess(self, logits):
        return [{"logits": [round(value, 4) for value in row]} for row in logits.tolist()]

    def get_insights(self, encoded, texts, target):
        return [{"tokens": self.tokenizer.convert_ids_to_tokens(encoded["input_ids"][0])}]
