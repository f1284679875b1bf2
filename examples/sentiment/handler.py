from transformers import AutoModelForSequenceClassification, AutoTokenizer

from v2serve.handlers import Handler, InvalidRequest, Param, Ragged, Response, Spec


class Sentiment(Handler):
    inputs = {"text": Spec("BYTES", [-1], encoding="utf-8")}
    outputs = {"label": Spec("BYTES", [-1]), "scores": Spec("FP32", [-1, 2])}
    params = {"temperature": Param(1.0, per_row=True, minimum=0.01), "truncate": Param(True, per_row=True)}

    def load(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_dir)
        self.model = AutoModelForSequenceClassification.from_pretrained(self.model_dir).to(self.device)

    def prepare(self, request):
        encoded = self.tokenizer(request["text"].tolist(), truncation=True)
        cut = [bool(text.overflowing) for text in encoded.encodings]
        if any(cut) and not request.params["truncate"]:
            raise InvalidRequest(f"text {cut.index(True)} is over {self.tokenizer.model_max_length} tokens")
        return {"ids": Ragged(encoded["input_ids"], pad=self.tokenizer.pad_token_id), "cut": cut}

    def forward(self, batch):
        logits = self.model(batch["ids"], attention_mask=batch.mask("ids")).logits
        return {"scores": (logits / batch.column("temperature")[:, None]).softmax(-1), "cut": batch["cut"]}

    def finish(self, request, outputs):
        labels = [self.model.config.id2label[index] for index in outputs["scores"].argmax(-1).tolist()]
        answer = {"label": labels, "scores": outputs["scores"]}
        return Response(answer, {"truncated": True}) if outputs["cut"].any() else answer
