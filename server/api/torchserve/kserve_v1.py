"""KServe's V1 protocol. Its model routes have the same paths as OpenAI's, so they answer for both."""

from collections.abc import Callable

from v2serve.envelopes.codecs.openai.common import refuse
from v2serve.envelopes.errors import V2Error
from v2serve.server.api import handler_headers
from v2serve.server.api.openai.names import find_model
from v2serve.server.api.openai.routes import OpenAiApi
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_upload
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, error_response, json_response

from .inference import as_response


class KServeV1Api:
    def __init__(self, repository: Repository, openai: OpenAiApi, envelope: Callable[[], str]) -> None:
        self._repository = repository
        self._openai = openai
        self._envelope = envelope

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/models/([^/:]+)(?::|%3[aA])(predict|explain)", self._predict),
            Route("GET", "/v1/models", self._models, refuse),
            Route("GET", "/v1/models/([^/:]+)", self._model, refuse),
        ]

    async def _predict(self, request: HttpRequest, name: str, action: str) -> HttpResponse:
        model = self._repository.find(name)
        if model.is_unknown:
            await model.learn(request.timeout)
        if action == "explain" and model.instance and not model.is_stock:
            return json_response({"error": f"model {name!r} gives no explanations"}, 501)
        headers = handler_headers.on_v2(model, request) | {"explain": str(action == "explain")}
        codec = "v1_b64" if self._envelope() == "json" else "v1"
        return as_response(await model.submit(ticket_for_upload(request, self._repository.limits, codec, headers)))

    async def _models(self, request: HttpRequest) -> HttpResponse:
        listed = self._openai.listed()
        return json_response({"models": [entry["id"] for entry in listed["data"]], **listed})

    async def _model(self, request: HttpRequest, name: str) -> HttpResponse:
        try:
            model = find_model(self._repository, name)
        except V2Error as error:  # OpenAI's form suits both, as KServe's client reads only the status
            return error_response(error, refuse(error))
        fields = {"name": model.name, "ready": model.ready, **self._openai.describe(model.name)}
        return json_response(fields) if model.ready else json_response(fields | {"error": model.reason}, 503)
