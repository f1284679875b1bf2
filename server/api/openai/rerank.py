"""The routes for reranking: Cohere's, Jina's and vLLM's, and text-embeddings-inference's (TEI's)."""

from v2serve.envelopes.codecs.openai.common import refuse
from v2serve.envelopes.codecs.openai.rerank import read_route, refuse_as_tei
from v2serve.envelopes.errors import V2Error
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.api.whole_bodies import read_whole
from v2serve.server.limits import Allowance
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response

from .names import find_model
from .only_model import only_model
from .tei import TEI_PATH


class RerankApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving

    def routes(self) -> list[Route]:
        return [Route("POST", f"{TEI_PATH}(?:/openai)?(?:/v[12])?/rerank", self._answer, refuse)]

    async def _answer(self, request: HttpRequest, name_in_path: str) -> HttpResponse:
        limits = self._repository.limits
        (name, is_tei), body = await read_whole(request, limits, self._arriving, read_route)
        try:
            name = name_in_path or name
            model = only_model(self._repository, "rerank") if name is None else find_model(self._repository, name)
            reply = await model.submit(ticket_for_body(request, body, limits, "rerank", {}))
        except V2Error as error:
            return error_response(error, refuse_as_tei(error) if is_tei else refuse(error))
        return HttpResponse(reply.status, reply.body)
