"""OpenTelemetry's spans for each inference. Imported only if the OTEL_* variables, which the SDK reads, ask for it."""

import importlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from v2serve.envelopes.messages import Span

_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
# A collector that is down must not take the shutdown past its 30 s.
_FLUSH_SECONDS = 2


class Tracer:
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes.get("service.name")).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "v2serve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip().lower())))
        self._tracer = self._provider.get_tracer("v2serve")

    def prepare(self, headers: Mapping[bytes, bytes]) -> "Trace":
        return Trace(self._tracer, headers)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class Trace:
    """One call's trace. It has spans only if the call reaches a model, so probes leave none."""

    def __init__(self, tracer: trace.Tracer, headers: Mapping[bytes, bytes], parent: trace.Span | None = None) -> None:
        self._tracer = tracer
        self._headers = headers
        self._parent = parent
        self._span: trace.Span | None = None
        self._epoch = time.time() - time.monotonic()

    def begin(self, model: str, version: str, arrived_at: float) -> bool:
        """Returns whether the call is sampled."""
        if self._span is None:
            carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in self._headers.items()}
            self._span = self._tracer.start_span(
                f"infer {model}",
                trace.set_span_in_context(self._parent) if self._parent else propagate.extract(carrier, Context()),
                trace.SpanKind.INTERNAL if self._parent else trace.SpanKind.SERVER,
                {"v2serve.model": model, "v2serve.version": version},
                start_time=self._nanoseconds(arrived_at),
            )
        return self._span.is_recording()

    def add(self, spans: Sequence[Span], request_id: str) -> None:
        """Each span has its request's id, as a gRPC stream carries many."""
        assert self._span is not None
        within, attributes = trace.set_span_in_context(self._span), {"v2serve.request_id": request_id}
        for name, start, end in spans:
            span = self._tracer.start_span(name, within, attributes=attributes, start_time=self._nanoseconds(start))
            span.end(self._nanoseconds(end))

    def for_call(self) -> "Trace":
        """Returns the trace of a call that this request's pipeline makes."""
        return Trace(self._tracer, {}, self._span)

    def end(self, method: str, path: str, status: int, request_id: str) -> None:
        if self._span is None:
            return
        if self._parent:
            self._span.set_attribute("v2serve.status", status)
        elif method == "gRPC":
            self._span.set_attributes({"rpc.system": "grpc", "rpc.method": path, "rpc.grpc.status_code": status})
        else:
            self._span.set_attributes(
                {"http.request.method": method, "url.path": path, "http.response.status_code": status}
            )
        self._span.set_attribute("v2serve.request_id", request_id)
        if status >= 500 or (method == "gRPC" and status in (4, 13, 14)):  # the server is at fault
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end(self._nanoseconds(time.monotonic()))

    def _nanoseconds(self, moment: float) -> int:
        return int((self._epoch + moment) * 1e9)


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = _PROTOCOLS.get((given or "http/protobuf").strip().lower())
        if not protocol:
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL: expected http/protobuf or grpc, got {given!r}")
        kind = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter").OTLPSpanExporter
    else:
        found = tuple(entry_points(group="opentelemetry_traces_exporter", name=name))
        if not found:
            raise ValueError(f"OTEL_TRACES_EXPORTER: no exporter named {name!r} is installed")
        kind = found[0].load()
    exporter: SpanExporter = kind()
    return exporter
