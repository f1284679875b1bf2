from transformers import AutoModelForSequenceClassification, AutoTokenizer

from v2serve.handlers import Handler, Param, Ragged, Spec


class Sentiment(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {"label": Spec("BYTES", [-1]), "scores": Spec("FP32", [-1, 2])}
    params = {"temperature": Param(1.0, per_row=True, minimum=0.01)}

    def load(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_dir)
        self.model = AutoModelForSequenceClassification.from_pretrained(self.model_dir).to(self.device)

    def prepare(self, request):
        ids = self.tokenizer(request["text"].tolist(), truncation=True)["input_ids"]
        return {"ids": Ragged(ids, pad=self.tokenizer.pad_token_id)}

    def forward(self, batch):
        logits = self.model(batch["ids"], attention_mask=batch.mask("ids")).logits
        return {"scores": (logits / batch.column("temperature")[:, None]).softmax(-1)}

    def finish(self, request, outputs):
        labels = [self.model.config.id2label[index] for index in outputs["scores"].argmax(-1).tolist()]
        return {"label": labels, "scores": outputs["scores"]}
