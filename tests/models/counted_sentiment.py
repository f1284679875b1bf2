"""The sentiment example, which also reports the company that a request kept, and can be made to fail."""

from handler import Sentiment

from v2serve.handlers import Response


class Counted(Sentiment):
    def forward(self, batch):
        if any(request.parameters.get("explode") for request in batch.requests):
            raise RuntimeError("as asked")
        return {**super().forward(batch), "company": [len(batch.requests)] * batch.rows}

    def finish(self, request, outputs):
        answer = super().finish(request, outputs)
        return Response(getattr(answer, "outputs", answer), parameters={"company": max(outputs["company"])})
