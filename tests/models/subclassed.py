"""Reaches past the four hooks, as a stored archive may: it wraps `handle`, and builds on a ready-made handler."""

from v2serve.envelopes.settings import BatchLimits
from v2serve.handlers import Response
from v2serve.handlers.embedding import EmbeddingHandler


class Subclassed(EmbeddingHandler):
    def handle(self, data, context):
        results = super().handle(data, context)
        return [
            Response(r.outputs, {"rows": BatchLimits().max_rows}) if isinstance(r, Response) else r for r in results
        ]

    def finish(self, request, outputs):
        return super().finish(request, {**outputs, "embedding": outputs["embedding"].neg()})
