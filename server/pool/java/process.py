"""A real TorchServe, reachable only through our scratch folder. Its launcher would leave Java running on SIGTERM."""

import asyncio
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import aiohttp

from v2serve.archives.properties import format_properties
from v2serve.server.options import StartError
from v2serve.server.pool.children import Child, Children, describe_exit

_START_SECONDS = 120
_MAX_SOCKET_PATH = 100
_TOKEN_MINUTES = 50 * 365 * 24 * 60
LARGEST_SIZE = (1 << 31) - 1
# These variables would lead out of the scratch folder, or around our envelope's limits.
_OVERRULED = ("TS_CONFIG_FILE", "TS_MODEL_SERVER_HOME")
# TorchServe copies a whole batch into one growing buffer. Past Netty's pool of 16 MiB blocks, each growth is fresh
# memory, zeroed. These give one pool of 128 MiB blocks, and let Netty skip the zeroing.
BUFFER_FLAGS = (
    *(f"-Dio.netty.allocator.{flag}" for flag in ("maxOrder=14", "numDirectArenas=1", "numHeapArenas=0")),
    "-Dio.netty.tryReflectionSetAccessible=true",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    # A large body arrives as hundreds of small buffers, which Netty would track and recycle one by one.
    "-Dio.netty.leakDetection.level=disabled",
    "-Dio.netty.recycler.maxCapacityPerThread=0",
)


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        place = f"in JAVA_HOME, {home}" if home else "on the PATH"
        raise StartError(
            f"--engine torchserve needs Java 17, and there is none {place}: install it, or use --engine embedded"
        )
    return java


class JavaServer:
    def __init__(self, children: Children) -> None:
        self._java = find_java()
        self._children = children
        self._folder = children.scratch / "ts"
        self._child: Child | None = None
        if len(os.fsencode(self._folder / ".ts.sock.9000")) > _MAX_SOCKET_PATH:
            raise StartError(f"{self._folder} is too long a path for a unix socket: set TMPDIR to a shorter one")
        self._folder.mkdir()
        self.inference = self._session("in.sock")
        self.management = self._session("ad.sock")

    async def start(self) -> None:
        """Returns once TorchServe answers."""
        key_file = self._folder / "key_file.json"
        for stale in (key_file, *self._folder.glob("*.sock*")):
            stale.unlink(missing_ok=True)
        package = importlib.util.find_spec("ts")
        assert package is not None and package.origin is not None
        home = Path(package.origin).parent
        command = [
            self._java,
            f"-Dmodel_server_home={home.parent}",
            f"-Djava.io.tmpdir={self._folder}",
            f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
            "-XX:-UsePerfData",
            *BUFFER_FLAGS,
            *("-cp", str(home / "frontend" / "*"), "org.pytorch.serve.ModelServer"),
            *("--python", sys.executable, "-f", str(self._write_config()), "-s", str(self._folder)),
            *("-ncs", "--enable-model-api"),
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _OVERRULED}
        self._child = child = self._children.spawn(command, cwd=self._folder, env=environment, stdout=sys.stderr)
        for _ in range(_START_SECONDS * 10):
            status = child.process.poll()
            if status is not None:
                raise StartError(f"TorchServe {describe_exit(status)} at its start; it needs Java 17 or later")
            try:
                tokens = json.loads(key_file.read_bytes())
                self.management.headers["Authorization"] = f"Bearer {tokens['management']['key']}"
                self.inference.headers["Authorization"] = f"Bearer {tokens['inference']['key']}"
                async with self.management.get("/models"), self.inference.get("/ping"):
                    return
            except (aiohttp.ClientError, OSError, ValueError):
                await asyncio.sleep(0.1)
        await child.end()
        raise StartError(f"TorchServe did not answer within {_START_SECONDS} s")

    @property
    def pids(self) -> list[int]:
        return [self._child.process.pid] if self._child else []

    async def wait(self) -> int:
        assert self._child is not None
        return await self._child.wait()

    async def stop(self) -> None:
        await self.inference.close()
        await self.management.close()
        if self._child:
            await self._child.end()  # it holds nothing to save, and its workers end with our process group

    def _session(self, socket_name: str) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            "http://torchserve",
            connector=aiohttp.UnixConnector(str(self._folder / socket_name), limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding"),
        )

    def _write_config(self) -> Path:
        properties = {
            "inference_address": f"unix:{self._folder / 'in.sock'}",
            "management_address": f"unix:{self._folder / 'ad.sock'}",
            "metrics_address": f"unix:{self._folder / 'me.sock'}",
            "enable_metrics_api": "false",
            "disable_system_metrics": "true",
            # Its gRPC cannot be turned off. It gets two free ports on loopback, and tokens that only we can read.
            "token_expiration_min": str(_TOKEN_MINUTES),
            **{f"grpc_{api}_address": "127.0.0.1" for api in ("inference", "management")},
            **{f"grpc_{api}_port": "0" for api in ("inference", "management")},
            "allowed_urls": "none",
            "decode_input_request": "false",
            "prefer_direct_buffer": "true",
            # The front and the envelope hold the limits, and word the refusals.
            "max_request_size": str(LARGEST_SIZE),
            "max_response_size": str(LARGEST_SIZE),
        }
        path = self._folder / "config.properties"
        path.write_text(format_properties(properties), encoding="ascii")
        return path
