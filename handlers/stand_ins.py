"""What answers a pipeline's calls in a `Harness`, in the place of its models."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any

from v2serve.batching.job import Job
from v2serve.batching.scatter import pad_ragged
from v2serve.envelopes.client import readable
from v2serve.envelopes.errors import Kind, V2Error
from v2serve.envelopes.messages import ActiveRequest, Request, Response
from v2serve.envelopes.outputs import as_response, to_tensor
from v2serve.envelopes.signature import Signature
from v2serve.runtime.calls import as_arrays
from v2serve.runtime.local_calls import NoRoutes
from v2serve.runtime.pipeline_executor import JoinedChunks
from v2serve.runtime.runs import OpenCall, names_for


class StandIns(NoRoutes):
    def __init__(self, uses: Sequence[str], given: Mapping[str, Any]) -> None:
        names = names_for(uses)
        unknown = [name for name in given if name not in names]
        if unknown:
            raise ValueError(f"models has {unknown[0]!r}, which is not in the pipeline's `uses`: {list(uses)}")
        self._stand_ins = {names[name]: stand_in for name, stand_in in given.items()}
        missing = [entry for entry in uses if entry not in self._stand_ins]
        if missing:
            raise ValueError(f"the pipeline uses {missing[0]!r}: give a stand-in, as in models={{{missing[0]!r}: ...}}")

    def start(self, caller: ActiveRequest, model: str, request: Request, streams: bool) -> OpenCall:
        return _StandInCall(self._stand_ins[model], request, streams)


class _StandInCall:
    def __init__(self, stand_in: Any, request: Request, streams: bool) -> None:
        self._request, self._streams = request, streams
        self._answers = self._answer(stand_in)
        self._waiting: asyncio.Task[Any] | None = None

    async def next(self) -> Response | None:
        self._waiting = asyncio.current_task()
        try:
            await asyncio.sleep(0)  # other runs get their turn, as they would beside a real model
            answer = await anext(self._answers, None)
            return answer and as_arrays(answer, self._request)
        except V2Error:
            raise
        except Exception as error:
            raise V2Error(Kind.INTERNAL, f"the stand-in failed with {type(error).__name__}: {error}") from error
        finally:
            self._waiting = None

    def close(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    async def _answer(self, stand_in: Any) -> AsyncGenerator[Response, None]:
        inputs = {name: readable(tensor).copy() for name, tensor in self._request.inputs.items()}
        if hasattr(stand_in, "infer"):
            stand_in = stand_in.stream if self._streams else stand_in.infer
        result = stand_in(inputs, self._request.parameters) if callable(stand_in) else stand_in
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, Iterator):
            result = _as_async(result)
        if not inspect.isasyncgen(result):
            yield _with_tensors(result)
        elif self._streams:
            async for chunk in result:
                yield _with_tensors(chunk)
        else:
            joined = JoinedChunks(Job(self._request, {}, 0, None), Signature({}, {}, {}))
            async for chunk in result:
                joined.add_chunk(_with_tensors(chunk))
            yield joined.result()


async def _as_async(chunks: Iterator[Any]) -> AsyncGenerator[Any, None]:
    for chunk in chunks:
        yield chunk


def _with_tensors(result: object) -> Response:
    response = as_response(result)
    outputs = {name: to_tensor(name, value) for name, value in pad_ragged(response.outputs).items()}
    return Response(outputs, response.parameters)
