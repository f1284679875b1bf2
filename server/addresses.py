"""Where the server listens: by its flags, then by `config.properties`, then by default."""

import logging

from v2serve.archives.server_config import ServerConfig

from .options import LOOPBACK, Management, Options, StartError
from .transport.listeners import Address

logger = logging.getLogger("v2serve")

_DEFAULT_PORTS = {"http": 8080, "grpc": 8081, "metrics": 8082}
_TORCHSERVE_MANAGEMENT_PORT, _TORCHSERVE_GRPC_PORT = 8081, 7070


def choose_addresses(options: Options, config: ServerConfig) -> tuple[dict[str, Address], Management]:
    flags = {"http": options.http_port, "grpc": options.grpc_port, "metrics": options.metrics_port}
    flags |= {"management": options.management_port}
    for role, problem in config.address_problems.items():
        if flags[role] is None and role != "management":
            raise StartError(f"{problem}: change it, or give --{role}-port")
        logger.warning("%s; it is not used", problem)
    host = options.host or config.hosts.get("http") or LOOPBACK
    addresses = {}
    for role, default in _DEFAULT_PORTS.items():
        own_host = host if options.host or flags[role] is not None else config.hosts.get(role, host)
        addresses[role] = Address(own_host, config.ports.get(role, default) if (port := flags[role]) is None else port)
    if options.engine != "embedded":
        return addresses, Management()
    taken = {own.port: role for role, own in addresses.items() if own.port}
    if options.grpc_port is None and "grpc" not in config.ports and _TORCHSERVE_GRPC_PORT not in taken:
        addresses["TorchServe gRPC"] = Address(
            options.host or config.hosts.get("grpc", LOOPBACK), _TORCHSERVE_GRPC_PORT, False
        )
    port = config.ports.get("management") if options.management_port is None else options.management_port
    host = config.hosts.get("management") or (options.host if port is not None else None) or LOOPBACK
    if port is None:
        is_apart = options.grpc_port is None and _TORCHSERVE_MANAGEMENT_PORT not in taken
        addresses |= {"management": Address(host, _TORCHSERVE_MANAGEMENT_PORT, False)} if is_apart else {}
        return addresses, Management(("management", "grpc", "http"), host, is_elsewhere_too=True)
    if taken.get(port, "metrics") == "metrics":
        addresses["management"] = Address(host, port, is_needed=options.management_port is not None)
    return addresses, Management(("management", taken.get(port, "management")), host)
