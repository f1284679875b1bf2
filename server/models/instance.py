"""One load of a model. It outlasts its workers, which the memory budget may end and start again."""

import asyncio
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from v2serve.envelopes.messages import ModelInfo
from v2serve.envelopes.sessions import Session
from v2serve.server.ipc.messages import Done, Failed
from v2serve.server.pool.backend import ModelPlan, Pool, WorkerState, deadline_passed, queue_full
from v2serve.server.pool.ticket import Ticket

from .scheduling import run_scheduled


@dataclass(eq=False)
class Instance:
    """A reload makes a new one, and retires the old."""

    pool: Pool
    plan: ModelPlan
    scratch: Path
    version: str = ""
    handler: str = ""
    """A ready-made kind, or the handler's file."""
    memory: dict[str, int] = field(default_factory=dict)
    """The bytes that it takes on each device."""
    requests: dict[Ticket, None] = field(default_factory=dict)
    """The open requests, the oldest first."""
    has_info: bool = True
    """False until it has first had workers. Only they know its signature, and what kind of handler it has."""
    is_closed: bool = False
    """Whether new requests must wait, as it has no workers or is about to lose them."""
    waiters: dict["asyncio.Future[None]", float] = field(default_factory=dict)
    """The callers that wait for it to open, each with the time at which it came."""
    on_waiter: Callable[[], None] = lambda: None
    """Is called for each new one."""
    problem: str = ""
    """Why it cannot be given workers at present."""

    async def run(self, ticket: Ticket) -> Done | Failed:
        self.requests[ticket] = None
        try:
            if ticket.deadline < math.inf or self.plan.is_scheduled:
                return await run_scheduled(ticket, self.pool, self.plan)
            self.pool.submit(ticket)
            return await ticket.future
        except asyncio.CancelledError:
            self.pool.cancel(ticket)
            raise
        finally:
            del self.requests[ticket]

    async def wait_until_open(self, name: str, deadline: float) -> None:
        """It also returns if the instance is retired meanwhile. Raises V2Error."""
        if len(self.waiters) >= self.plan.queue_size:
            raise queue_full(name)
        opened, now = asyncio.get_running_loop().create_future(), time.monotonic()
        self.waiters[opened] = now
        self.on_waiter()
        try:
            async with asyncio.timeout(deadline - now if deadline < math.inf else None):
                await opened
        except TimeoutError:
            raise deadline_passed() from None
        finally:
            del self.waiters[opened]

    @property
    def is_cold(self) -> bool:
        return isinstance(self.pool, ColdPool)

    async def retire(self, cause: str) -> None:
        """Ends the workers once they have answered their requests. Streams that outlast the grace are told `cause`."""
        grace_ends_at = time.monotonic() + self.plan.stream_grace
        try:
            while self.requests or (self.pool.has_lasting_work and time.monotonic() < grace_ends_at):
                if time.monotonic() >= grace_ends_at:
                    self.pool.end_lasting_work(cause)
                await asyncio.sleep(0.02)
            self.pool.end_lasting_work(cause)  # sessions that have no open request
        finally:
            await self.pool.close()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)


class ColdPool:
    """Stands for the workers of a model that loads on demand. It is ready, though no request reaches it."""

    ready, has_lasting_work = True, False
    queued = waiting = max_wait = 0

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.workers: Sequence[WorkerState] = []
        self.pids: list[int] = []

    def end_lasting_work(self, cause: str) -> None:
        pass

    def forget(self, session: Session[Any]) -> None:
        pass

    def displace(self, caller: int, size: int, lacking: int) -> bool:
        return False

    async def close(self) -> None:
        pass
