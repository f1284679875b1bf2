"""OpenAI's routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from v2serve.envelopes.codecs.openai import audio as openai_audio
from v2serve.envelopes.codecs.openai.common import read_model_name, refuse
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import Buffer
from v2serve.server.api.events import Events
from v2serve.server.api.routing import Route
from v2serve.server.api.tickets import ticket_for_body
from v2serve.server.api.torchserve.inference import as_response
from v2serve.server.api.whole_bodies import MAX_JSON_BYTES, read_whole
from v2serve.server.limits import Allowance
from v2serve.server.models.repository import Repository
from v2serve.server.transport.http_messages import HttpRequest, HttpResponse, json_response

from .names import find_model


class OpenAiApi:
    def __init__(self, repository: Repository, arriving: Allowance) -> None:
        self._repository = repository
        self._arriving = arriving
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        """Where KServe's V1 is served too, its routes answer `/v1/models` for both APIs."""
        answers: dict[str, Callable[[HttpRequest], Awaitable[HttpResponse]]] = {
            "embeddings": partial(self.answer, "embeddings"),
            "completions": partial(self.answer, "completions"),
            "chat/completions": partial(self.answer, "chat"),
            "audio/transcriptions": partial(self._answer_form, "transcriptions"),
            "audio/translations": partial(self._answer_form, "translations"),
        }
        return [
            *(Route("POST", f"(?:/openai)?/v1/{path}", answer, refuse) for path, answer in answers.items()),
            Route("GET", "(?:/openai)?/v1/models", self._models, refuse),
            Route("GET", "(?:/openai)?/v1/models/([^:]+)", self._model, refuse),
        ]

    async def answer(self, codec: str, request: HttpRequest) -> HttpResponse:
        return await self._ask(codec, request, read_model_name, MAX_JSON_BYTES, {})

    async def _answer_form(self, codec: str, request: HttpRequest) -> HttpResponse:
        kind = request.header(b"content-type") or ""
        headers = {openai_audio.FORM_TYPE_HEADER: kind if kind.isascii() and kind.isprintable() else ""}
        most_bytes = self._repository.limits.request_bytes
        return await self._ask(codec, request, openai_audio.read_model_name, most_bytes, headers)

    async def _ask(
        self, codec: str, request: HttpRequest, scan: Callable[[Buffer], str], most_bytes: int, headers: dict[str, str]
    ) -> HttpResponse:
        events, limits = Events(request), self._repository.limits
        try:
            name, body = await read_whole(request, limits, self._arriving, scan, most_bytes)
            model = find_model(self._repository, name)
            reply = await model.submit(ticket_for_body(request, body, limits, codec, headers, outlet=events))
        except V2Error as error:
            response = events.fail(error, refuse)
            if response.status == 500:  # OpenAI's client would try twice more, to the same end
                response.headers += b"X-Should-Retry: false\r\n"
            return response
        if reply.head:  # the reply is neither JSON nor events
            return as_response(reply)
        return events.end(reply)

    def listed(self) -> dict[str, Any]:
        names = dict.fromkeys(model.name for model in self._repository.models)
        return {"object": "list", "data": list(map(self.describe, names))}

    async def _models(self, request: HttpRequest) -> HttpResponse:
        return json_response(self.listed())

    async def _model(self, request: HttpRequest, name: str) -> HttpResponse:
        return json_response(self.describe(find_model(self._repository, name).name))

    def describe(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "v2serve"}
