"""Free ports on loopback."""

import itertools
import random
import socket
from contextlib import suppress

# Linux serves port 0 and outgoing connections from a higher range, so it cannot take one of these before a slow
# server has bound it. The start is random so that runs side by side stay apart.
_PORTS = range(10_000, 32_768)
_turns = itertools.count(random.SystemRandom().randrange(len(_PORTS)))


def free_ports(count: int) -> list[int]:
    """Each call goes on from the last, as the ports of a server that is still starting look free."""
    candidates = (_PORTS[turn % len(_PORTS)] for turn in itertools.islice(_turns, len(_PORTS)))
    return list(itertools.islice(filter(_is_free, candidates), count))


def _is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False
