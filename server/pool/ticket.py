"""The front's one record of a request."""

import asyncio
import hmac
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from v2serve.common.request_ids import RequestId
from v2serve.envelopes.errors import V2Error
from v2serve.envelopes.messages import CALLER_HEADER, Buffer
from v2serve.envelopes.sessions import Mark, Session
from v2serve.server.ipc.messages import Digests, Done, Failed
from v2serve.server.limits import SizeLimits

from .relay import Outlet, Relay

if TYPE_CHECKING:
    from .dispatch import Consumer

NO_WORKER = -1
# With this, the digest of a key is of no use in guessing the key.
_SECRET = secrets.token_bytes(32)


class Ticket(Struct, eq=False):
    """A request, from the route that makes it, through `Model.submit`, to its reply. Its body is never decoded here."""

    codec: str
    """The name of the codec with which the worker reads the body."""
    headers: dict[str, str]
    pieces: list[Buffer]
    size: int
    """The body's bytes once it is inflated."""
    limits: SizeLimits
    request_id: RequestId
    arrived_at: float
    """The time on the `time.monotonic` clock, as are all times here."""
    caller: int = 0
    """Tickets with the same caller share one turn in the queue. A route gives each connection its number."""
    version: str = ""
    """The model's version, if the request names one."""
    outlet: Outlet | None = None
    """Where the chunks go if the reply is streamed."""
    make_room: Callable[[int, int], None] | None = None
    """Is called with the size of each reply or chunk, and the limit on unread bytes. It raises if there is no room."""
    caller_key: bytes = b""
    """The key with which the caller got in, if it needed one. Sessions and cached prefixes belong to it."""
    mark: Mark | None = None
    """Is set by a route that names a session outside the request's body."""
    deadline: float = math.inf
    receive: "Callable[[Ticket, Callable[[int], None]], Awaitable[None]] | None" = None
    """Fills in a body that is still arriving. It reports the size so far to its second argument, which may refuse."""

    # The model and its pool set the rest.
    future: "asyncio.Future[Done | Failed]" = field(default_factory=asyncio.Future)
    is_traced: bool = False
    priority: int = 0
    """The lowest number goes first."""
    queue_timeout: float = 0.0
    id: int = -1
    """The number by which messages name the request. It grows in the order of joining the queue."""
    queued_at: float = 0.0
    waited: float = 0.0
    """The seconds that it spent in the queue, once it has left."""
    consumer: "Consumer | None" = None
    relay: Relay | None = None
    """Is made for the first chunk. From then on the request cannot be run again."""
    is_stream: bool = False
    """Whether it has made a chunk, which was sent or is to be joined. It may then never end."""
    is_suspect: bool = False
    """Whether it waits for its trial, or is in it."""
    runs_again: bool = False
    """Whether its trial was cut short, so that it goes back to the queue."""
    losses: int = 0
    """How many processes were lost while they held the request."""
    digests: Digests | None = None
    """Is set once the request has begun to run alone."""
    has_side_effects: bool = False
    """Whether it is a pipeline's request, and has called a model that must not run a request twice."""
    failed_in_front: bool = False
    was_cut_short: bool = False
    """Whether its outlet wanted no more chunks."""
    fragments: dict[int, int] | None = None
    """What `Affinity` knows its body by, where several workers cache prefixes."""

    # These matter only where the model keeps sessions.
    session: Session[Any] | None = None
    worker: int = NO_WORKER
    """The worker whose queue it is in."""
    was_sent: bool = False
    on_stream: Callable[[], None] | None = None
    """Is called when it turns out to be a stream."""

    def name_caller(self) -> None:
        """Tells the handler whose key this is. Whatever the client sent under that header's name is dropped."""
        headers = {name: value for name, value in self.headers.items() if name.lower() != CALLER_HEADER}
        self.headers = headers | {CALLER_HEADER: hmac.new(_SECRET, self.caller_key, "sha256").hexdigest()}

    def fail(self, error: V2Error) -> None:
        if not self.future.done():
            self.failed_in_front = True
            self.future.set_result(Failed.of(self.id, error))

    @property
    def failed_in_worker(self) -> bool:
        if self.failed_in_front or not self.future.done() or self.future.cancelled():
            return False
        return isinstance(self.future.result(), Failed)
