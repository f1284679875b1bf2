"""The routes for reranking: Cohere's, Jina's and vLLM's, and text-embeddings-inference's (TEI's)."""

from v2serve.envelopes.codecs.json_fields import BadField
from v2serve.envelopes.codecs.openai.common import refuse
from v2serve.envelopes.codecs.openai.rerank import is_reranker, read_route, refuse_as_tei
from v2serve.envelopes.errors import V2Error, show
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.api.whole_bodies import read_whole
from v2serve.server.limits import Allowance
from v2serve.server.models.model import Model
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response

from .names import find_model


class RerankApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving

    def routes(self) -> list[Route]:
        return [Route("POST", "(?:/openai)?(?:/v[12])?/rerank", self._answer, refuse)]

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        limits = self._repository.limits
        (name, is_tei), body = await read_whole(request, limits, self._arriving, read_route)
        try:
            model = self._only_reranker() if name is None else find_model(self._repository, name)
            reply = await model.submit(ticket_for_body(request, body, limits, "rerank", {}))
        except V2Error as error:
            return error_response(error, refuse_as_tei(error) if is_tei else refuse(error))
        return HttpResponse(reply.status, reply.body)

    def _only_reranker(self) -> Model:
        """TEI serves one model, so its clients name none."""
        models = list(self._repository.models)
        infos = [(model.name, model.instance.pool.info) for model in models if model.instance]
        names = sorted({name for name, info in infos if is_reranker(info.inputs, info.outputs)})
        if len(names) == 1:
            return self._repository.find(names[0])
        unready = [model for model in models if not model.instance]
        if unready and not names:
            return unready[0]  # it may be the one, and says why it is not ready
        has = f"the rerankers {show(names)}" if names else "no reranker"
        raise BadField("model", f'expected "model" as the name of a reranker, as the server has {has}')
