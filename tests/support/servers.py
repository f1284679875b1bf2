"""Real servers, on loopback."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from devtools.ports import free_ports
from support import ROOT
from support.bodies import Answer
from support.packing import V2SERVE
from v2serve.archives.properties import format_properties, read_properties


def wait_until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.05)


def together(calls):
    """Starts all the calls at the same moment, and returns their results in order."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def events(server, path, body, headers=None):
    """Yields each server-sent event's JSON as it comes. Closing the generator hangs up."""
    with closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body), server.headers | (headers or {}))
        with connection.getresponse() as reply:
            assert reply.getheader("Content-Type") == "text/event-stream; charset=utf-8", reply.read()
            unread = b""
            while piece := reply.read1():
                *whole, unread = (unread + piece).split(b"\n\n")
                yield from (json.loads(event.removeprefix(b"data: ")) for event in whole)
            assert not unread


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    http: int
    tls = None
    """The client's SSL context, if the server has TLS."""
    headers = {}
    """These are sent with every request."""
    stop_timeout = 30
    """The seconds between SIGTERM and SIGKILL."""

    def __init__(self, command, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        # Servers on one store must not inherit each other's changes, unless the test names a state folder.
        options["env"] = env = dict(options.get("env") or os.environ)
        if env.get("XDG_STATE_HOME") == os.environ.get("XDG_STATE_HOME"):
            env["XDG_STATE_HOME"] = str(Path(self._folder.name, "state"))
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not self._log.exists():  # A `wait_for` that failed has stopped the server already.
            return
        descendants = self.descendants()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self.stop_timeout)
        self.process.kill()
        self.process.wait()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.log[-6000:])
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def wait_for(self, condition, seconds=180):
        def met():
            assert self.process.poll() is None, self.log
            with suppress(ConnectionError):
                return condition()

        try:
            return wait_until(met, seconds)
        except BaseException:
            self.__exit__()
            raise

    def connect(self, port=None):
        if self.tls and port != self.metrics:
            return http.client.HTTPSConnection("127.0.0.1", port or self.http, timeout=120, context=self.tls)
        return http.client.HTTPConnection("127.0.0.1", port or self.http, timeout=120)

    def request(self, method, path, body=None, headers=None, port=None):
        connection, headers = self.connect(port), self.headers | (headers or {})
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            reply = connection.getresponse()
            return Answer(
                reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read(), reply.reason
            )
        finally:
            connection.close()

    def samples(self):
        text = self.request("GET", "/metrics", port=self.metrics).body.decode()
        return [sample for descendants in text_string_to_metric_families(text) for sample in descendants.samples]

    def get(self, path):
        return self.request("GET", path)

    def infer(self, model, body, headers=None):
        headers = {"Content-Type": "application/json"} if headers is None else headers
        return self.request("POST", f"/v2/models/{model}/infer", body, headers)


class V2Serve(Process):
    """The calls that only v2serve answers."""

    def control(self, name, action, **parameters):
        return self.request("POST", f"/v2/repository/models/{name}/{action}", {"parameters": parameters})

    def index(self):
        return {row["name"]: row for row in self.request("POST", "/v2/repository/index").json}

    def metric(self, name, **labels):
        found = [s.value for s in self.samples() if s.name == f"v2serve_{name}" and labels.items() <= s.labels.items()]
        assert found, f"no metric {name} {labels}"
        return sum(found)

    def share_forwards(self, model, calls):
        """Runs the calls at once, and checks that some forward held several of them."""

        def lone_and_all():
            return [self.metric("forward_requests_bucket", model=model, le=le) for le in ("1.0", "+Inf")]

        before = lone_and_all()
        results = together(calls)
        lone, every = (after - earlier for after, earlier in zip(lone_and_all(), before, strict=True))
        assert every > lone, "no forward held two requests"
        return results


class Server(V2Serve):
    """`v2serve start`, with one worker for each model unless `workers` says otherwise."""

    def __init__(self, store, *flags, engine="embedded", workers=1, wait=True, command=None, **options):
        self.http, self.grpc, self.metrics = free_ports(3)
        self.engine = engine
        command = command or [V2SERVE, "start", "--engine", engine, "--drain-delay", 0]
        ports = ["--http-port", self.http, "--grpc-port", self.grpc, "--metrics-port", self.metrics]
        places = ["--host", "127.0.0.1", *ports, *(["--model-store", store] if store else [])]
        super().__init__([*command, *places, *(["--workers", workers] if workers else []), *flags], **options)
        self.wait_for(self.has_loaded if wait else lambda: self.get("/v2/health/live").status == 200)

    def has_loaded(self):
        return "Metrics  http" in self.log


class InPlaceOfTorchServe(V2Serve):
    """`v2serve start` with the flags and the config.properties that `PlainTorchServe` has."""

    def __init__(self, store, **properties):
        config = store.parent / "ours.properties"
        self.http, self.management, self.metrics, self.grpc = write_torchserve_config(config, **properties)
        super().__init__([V2SERVE, "start", "--ncs", "--ts-config", config, "--model-store", store, "--drain-delay", 0])

    def wait_until_loaded(self):
        self.wait_for(lambda: "Metrics  http" in self.log)


class PlainTorchServe(Process):
    """Stock TorchServe with the top-level config.properties, but for its ports."""

    stop_timeout = 0  # Its launcher leaves Java running, so waiting would not help.

    def __init__(self, store, python=sys.executable, env=None, snapshots=False, wait_for=None, **properties):
        self._scratch = scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config = Path(scratch.name, "config.properties")
        self.http, self.management, self.metrics, self.grpc = write_torchserve_config(config, **properties)
        command = [
            python,
            "-m",
            "ts.model_server",
            "--foreground",
            *([] if snapshots else ["--ncs"]),
            "--ts-config",
            config,
            "--model-store",
            store,
        ]
        environment = {**os.environ, "TEMP": scratch.name, "TMPDIR": scratch.name, **(env or {})}
        super().__init__(
            [*command, "--log-config", ROOT / "server/pool/java/log4j2.xml"], cwd=scratch.name, env=environment
        )
        for name in [archive.stem for archive in store.glob("*.mar")] if wait_for is None else wait_for:
            self.wait_until_serving(name)

    def wait_until_serving(self, name):
        self.wait_for(lambda: "READY" in [worker["status"] for worker in self.workers(name)])

    def __exit__(self, *error):
        super().__exit__()
        self._scratch.cleanup()

    def workers(self, name):
        answer = self.request("GET", f"/models/{name}", port=self.management)
        return answer.json[0]["workers"] if answer.status == 200 else []


def write_torchserve_config(path, secured=(), **properties):
    """Writes config.properties with free ports. Returns those for inference, management, metrics and gRPC."""
    ports = free_ports(5)
    places = {}
    for api, port in zip(("inference", "management", "metrics"), ports, strict=False):
        scheme = "https" if api in secured else "http"
        places[f"{api}_address"] = f"{scheme}://127.0.0.1:{port}"
    places |= {"grpc_inference_port": str(ports[3]), "grpc_management_port": str(ports[4])}
    path.write_text(format_properties(read_properties(ROOT / "config.properties") | places | properties))
    return ports[:4]
