"""The soak's endless streams. They share the workers with its other requests, and reopen when a worker is lost."""

import itertools
import json

import aiohttp

_NO_TIMEOUT = aiohttp.ClientTimeout(sock_read=120)


class EndlessStreams:
    def __init__(self, session: aiohttp.ClientSession, wrong: list[str]) -> None:
        self.opened = self.chunks = 0
        self._session = session
        self._wrong = wrong

    async def keep_one_open(self) -> None:
        """Runs until it is cancelled, or a stream goes wrong."""
        while True:
            self.opened += 1
            number = self.opened
            try:
                ending = await self._read(number << 32)
            except (aiohttp.ClientError, TimeoutError) as error:
                ending = repr(error)
            if "died or hung" not in ending:
                self._wrong.append(f"stream {number} ended with {ending}")
                return

    async def _read(self, start: int) -> str:
        """Returns what ended the stream."""
        path, expected = "/v2/models/model/generate_stream", itertools.count(start)
        async with self._session.post(path, json={"x": start, "endless": True}, timeout=_NO_TIMEOUT) as reply:
            if reply.status != 200:
                return await reply.text()
            async for line in reply.content:
                if line.strip():
                    if json.loads(line.removeprefix(b"data: ")).get("y") != next(expected):
                        return line.decode()
                    self.chunks += 1
        return "no error"
