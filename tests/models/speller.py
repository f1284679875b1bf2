import itertools

from v2serve.handlers import Handler, Spec


class Speller(Handler):
    inputs = {"word": Spec("BYTES", [-1], encoding="utf-8")}

    def forward(self, batch):
        for i in itertools.count():
            batch.done |= [i >= len(word) for word in batch["word"]]
            yield {"letter": [word[i : i + 1] for word in batch["word"]]}
