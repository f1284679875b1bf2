"""The least that OpenAI's route takes for an embedding model: the sum of each text's bytes."""

from v2serve.handlers import Handler, Spec


class Sums(Handler):
    inputs = {"text": Spec("BYTES", [-1])}
    outputs = {"embedding": Spec("FP32", [-1, 1])}

    def forward(self, batch):
        return [[sum(text)] for text in batch["text"]]
